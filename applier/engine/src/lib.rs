//! Takes a bundle to hosts: connects, inspects, checks, plans and executes.
//!
//! [`apply`] has the sequence. `site`, `render` and `plan` decide without I/O;
//! `access`, `preflight`, `cluster` and `execute` talk to hosts. All of it runs on one thread.

mod access;
mod addons;
mod adoption;
mod aftercare;
mod apply;
mod certs;
mod change;
mod checks;
mod checkup;
mod cluster;
mod damage;
mod execute;
mod fleet;
mod kubeconfig;
mod operator;
mod plan;
mod preflight;
pub mod recovery;
mod render;
mod scrub;
mod secrets;
mod selection;
mod session;
mod site;
mod status;
mod steps;
mod supply;
mod support;
mod survey;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

pub use access::{ASKPASS_VARIABLE, Agents, askpass};
pub use apply::{Goal, Options, Origin, apply};
pub use certs::{Certificate, Certificates, certificates, renew_certificates};
pub use checks::waive;
pub use execute::Delivered;
pub use fleet::Access;
pub use kubeconfig::kubeconfig;
pub use operator::{Console, Event, Operator, Problem, Stop};
pub use selection::Selection;
pub use status::{HostStatus, PastRun, Status, status};
pub use steps::{Control, Outline, Report};
pub use support::support;

/// `1 host`, `2 hosts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes.div_ceil(1_000_000))
}

fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn whoami() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    let user = user.unwrap_or_else(|| format!("user {}", rustix::process::getuid().as_raw()));
    format!(
        "{user} on {}",
        rustix::system::uname().nodename().to_string_lossy()
    )
}
