//! Each command's steps, and the order in which they may run.

pub mod access;
pub mod adopt;
pub mod apply;
mod graph;
pub mod readdress;
pub mod reboot;
pub mod remove;
pub mod renew;
mod reroute;
pub mod reset;
pub mod restore;
pub mod rotate;
pub mod summary;

pub use graph::{Limit, Plan, Step, StepId, StepSummary, Work, digest};
pub use reroute::Reroute;
