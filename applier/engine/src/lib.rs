//! Takes a bundle to hosts: connects, inspects, checks, plans and executes.
//!
//! [`apply`] has the sequence. `site`, `render` and `plan` decide without I/O;
//! `access`, `preflight`, `cluster` and `execute` talk to hosts. All of it runs on one thread.

pub mod access;
mod addons;
mod adoption;
mod aftercare;
mod apply;
mod certificate;
mod certs;
mod change;
mod checks;
mod checkup;
mod cluster;
mod damage;
mod execute;
mod fleet;
mod goal;
mod identity;
mod kubeconfig;
mod observed;
mod operator;
mod outline;
mod places;
mod plan;
mod preflight;
mod probe;
mod questions;
pub mod recovery;
mod render;
mod scrub;
mod secrets;
mod selection;
mod session;
mod site;
mod static_pods;
mod status;
mod steps;
mod supply;
mod support;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod transition;
mod trouble;
mod wait;

pub use apply::{Options, Origin, apply};
pub use certificate::Certificate;
pub use certs::{Certificates, certificates, renew_certificates};
pub use fleet::Access;
pub use goal::Goal;
pub use kubeconfig::{kubeconfig, supersedes};
pub use operator::{Console, Event, Operator, Problem, Stop};
pub use outline::{BundleInUse, Delivered, Outline};
pub use selection::Selection;
pub use status::{EtcdStatus, HostStatus, PastRun, Status, status};
pub use steps::{Control, Report};
pub use supply::MediaCheck;
pub use support::support;
pub use text::{count, host_list};

use text::{megabytes, timestamp, whoami};
