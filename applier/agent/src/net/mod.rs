//! The host's addresses, and the routes and NAT rules that a cluster needs from its kernel.

mod interfaces;
mod iptables;
#[cfg(test)]
mod kernel_tests;
pub mod netlink;
pub mod nft;
mod pod_traffic;
pub mod routes;
pub mod tool;

use anyhow::{Context, Result, bail};
use kbundle_protocol::Network;

pub use interfaces::addresses;

use routes::{Owner, Request};
use tool::Tool;

/// One way in which the kernel differs from what is wanted, with its cure.
pub struct Repair {
    pub difference: String,
    cure: Box<dyn FnOnce() -> Result<()>>,
}

impl Repair {
    fn new(difference: String, cure: impl FnOnce() -> Result<()> + 'static) -> Self {
        Self {
            difference,
            cure: Box::new(cure),
        }
    }

    /// For a difference that only the operator can cure.
    fn impossible(difference: String, reason: anyhow::Error) -> Self {
        Self::new(difference, || Err(reason))
    }

    pub fn make(self) -> Result<()> {
        (self.cure)().context(self.difference)
    }
}

/// Makes the kernel match `network`, changing nothing that already does.
///
/// A failure stops nothing else: the error lists every one, a line each.
pub fn ensure(network: &Network) -> Result<()> {
    make_all(inspect(network, Tool::find("nft").as_ref()))
}

/// What [`ensure`] would change. Only reads.
pub fn differences(network: &Network) -> Result<Vec<String>> {
    let parts = inspect(network, Tool::find("nft").as_ref());
    let repairs = parts.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(repairs
        .into_iter()
        .flatten()
        .map(|repair| repair.difference)
        .collect())
}

/// Tells systemd that a `Type=notify` service is up. Does nothing elsewhere.
pub fn notify_ready() -> Result<()> {
    sd_notify::notify(&[sd_notify::NotifyState::Ready])
        .context("cannot tell systemd that the service is ready")
}

/// The repairs for each part that can be inspected on its own.
fn inspect(network: &Network, nft: Option<&Tool>) -> Vec<Result<Vec<Repair>>> {
    let on_link = network
        .virtual_ranges
        .iter()
        .map(|&range| Request { range, via: None });
    let to_nodes = network.pod_routes.iter().map(|route| Request {
        range: route.range,
        via: Some(route.via),
    });
    let requests: Vec<_> = on_link.chain(to_nodes).collect();
    let mut parts = vec![routes::repairs(
        Owner::NETWORK,
        &network.node_ips,
        &requests,
    )];
    parts.extend(pod_traffic::inspect(network, nft));
    parts
}

fn make_all(parts: Vec<Result<Vec<Repair>>>) -> Result<()> {
    let mut failures = Vec::new();
    for part in parts {
        match part {
            Ok(repairs) => {
                failures.extend(repairs.into_iter().filter_map(|repair| repair.make().err()))
            }
            Err(failure) => failures.push(failure),
        }
    }
    if failures.is_empty() {
        return Ok(());
    }
    let lines: Vec<_> = failures
        .iter()
        .map(|failure| format!("{failure:#}"))
        .collect();
    bail!(lines.join("\n"))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: std::net::IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }
}

impl std::fmt::Display for Family {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        })
    }
}
