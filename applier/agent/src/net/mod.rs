//! The host's addresses, and the routes and NAT rules that a cluster needs from its kernel.

mod family;
pub mod floating;
pub mod generation;
mod host_ports;
mod interfaces;
mod iptables;
#[cfg(test)]
mod kernel_tests;
pub mod neighbours;
pub mod netlink;
pub mod nft;
mod pod_traffic;
pub mod reach;
pub mod registry;
mod repair;
pub mod routes;
pub mod tool;

use anyhow::{Context, Result};
pub use family::Family;
use generation::Generation;
pub use interfaces::addresses;
use kbundle_protocol::Network;
use repair::{Repair, make_all};
use routes::{Owner, Request};
use tool::Tool;

/// Makes the kernel match `network`, changing nothing that already does.
///
/// A failure stops nothing else: the error lists every one, a line each.
pub fn ensure(network: &Network) -> Result<()> {
    make_all(inspect(network, Tool::find("nft").as_ref()))
}

/// Nothing tells of a change to iptables' legacy tables, so they are looked at once in so many passes.
const LEGACY_PASSES: u32 = 6;

/// Does what [`ensure`] does again and again, and also keeps pods' hostPorts.
#[derive(Default)]
pub struct Upkeep {
    /// What the packet rules were last found right for. To look again takes several processes.
    checked: Option<(Generation, Network)>,
    passes: u32,
}

impl Upkeep {
    pub fn ensure(&mut self, network: &Network) -> Result<()> {
        let now = Generation::read().map(|it| (it, network.clone()));
        let mut parts = vec![route_repairs(network)];
        self.passes = self.passes.wrapping_add(1);
        let is_due = self.passes.is_multiple_of(LEGACY_PASSES) && Generation::misses_some();
        if now.is_none() || now != self.checked || is_due {
            parts.extend(pod_traffic::inspect(network, Tool::find("nft").as_ref()));
            parts.push(Ok(host_ports::repairs()));
        }
        let result = make_all(parts);
        self.checked = now.filter(|_| result.is_ok());
        result
    }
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

/// kube-proxy takes over its rules in one backend of iptables, and those in the other would send Services astray.
pub fn stale_service_rules() -> Vec<String> {
    let stale = |family| {
        let other = iptables::Iptables::find(family)?.other_backend("nat")?;
        other
            .has_chain("nat", "KUBE-SERVICES")
            .then_some(other.name)
    };
    [Family::V4, Family::V6]
        .into_iter()
        .filter_map(stale)
        .collect()
}

/// Tells systemd that a `Type=notify` service is up. Does nothing elsewhere.
pub fn notify_ready() -> Result<()> {
    sd_notify::notify(&[sd_notify::NotifyState::Ready])
        .context("cannot tell systemd that the service is ready")
}

/// The repairs for each part that can be inspected on its own.
pub fn inspect(network: &Network, nft: Option<&Tool>) -> Vec<Result<Vec<Repair>>> {
    let mut parts = vec![route_repairs(network)];
    parts.extend(pod_traffic::inspect(network, nft));
    parts
}

fn route_repairs(network: &Network) -> Result<Vec<Repair>> {
    let on_link = network
        .virtual_ranges
        .iter()
        .map(|&range| Request { range, via: None });
    let to_nodes = network.pod_routes.iter().map(|route| Request {
        range: route.range,
        via: Some(route.via),
    });
    let requests: Vec<_> = on_link.chain(to_nodes).collect();
    routes::repairs(Owner::NETWORK, &network.node_ips, &requests)
}
