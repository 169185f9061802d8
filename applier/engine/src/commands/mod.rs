//! Each command's sequence: observe, plan, run.

pub mod apply;
pub mod backup;
pub mod certs;
pub mod kubeconfig;
pub mod load;
pub mod readdress;
pub mod reboot;
pub mod remove;
mod reroute;
pub mod reset;
pub mod restore;
pub mod rotate;
pub mod status;
pub mod support;
mod teardown;
pub mod trial;
