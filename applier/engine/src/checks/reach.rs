//! Whether hosts can reach each other's ports. Hosts that are yet to join listen on theirs for a moment.

use std::net::SocketAddr;

use anyhow::Result;
use futures_util::future::try_join_all;
use kbundle_manifests::inventory::API_PORT;
use kbundle_protocol::{Listen, Probe};

use crate::{
    Problem,
    fleet::Fleet,
    site::{Node, Site, Standing},
};

const KUBELET_PORT: u16 = 10250;
const ETCD_PORTS: [u16; 2] = [2379, 2380];

fn is_entering(node: &Node) -> bool {
    node.selected && node.standing != Standing::Member
}

/// The ports on `to` that `from` uses.
fn ports(from: &Node, to: &Node) -> Vec<u16> {
    let ports = [
        (API_PORT, to.is_control_plane()),
        (KUBELET_PORT, from.is_control_plane()),
        (
            ETCD_PORTS[0],
            from.is_control_plane() && to.is_control_plane(),
        ),
        (
            ETCD_PORTS[1],
            from.is_control_plane() && to.is_control_plane(),
        ),
    ];
    ports
        .into_iter()
        .filter(|&(_, used)| used)
        .map(|(port, _)| port)
        .collect()
}

fn targets(site: &Site, from: &Node) -> Vec<String> {
    let takes_part = |node: &Node| is_entering(node) || node.standing == Standing::Member;
    let is_new_pair = |to: &&Node| {
        to.index != from.index
            && takes_part(from)
            && takes_part(to)
            && (is_entering(from) || is_entering(to))
    };
    let addresses = site.nodes.iter().filter(is_new_pair).flat_map(|to| {
        let served = |port: &u16| is_entering(to) || to.facts.listening_ports.contains(port);
        ports(from, to)
            .into_iter()
            .filter(served)
            .map(|port| SocketAddr::new(to.ip(), port).to_string())
            .collect::<Vec<_>>()
    });
    // A balancer may well turn connections away while there is no cluster behind it.
    let balancer =
        is_entering(from) && site.settings.record.vip.is_none() && site.cluster.is_some();
    let registry = crate::render::registry::of(site, from).filter(|_| is_entering(from));
    addresses
        .chain(registry.map(|registry| registry.address.endpoint.to_string()))
        .chain(balancer.then(|| site.settings.endpoint.to_string()))
        .collect()
}

pub async fn check(site: &Site<'_>, fleet: &Fleet<'_>) -> Result<Vec<Problem>> {
    let listen = |open: bool| {
        try_join_all(site.entering().map(move |node| {
            let own = ports(node, node)
                .into_iter()
                .chain([KUBELET_PORT])
                .filter(|_| open);
            fleet.agent(node.index).call(Listen {
                addresses: own.map(|port| SocketAddr::new(node.ip(), port)).collect(),
            })
        }))
    };
    let probe = async |node: &Node<'_>| {
        let targets = if node.waives("reachability") {
            Vec::new()
        } else {
            targets(site, node)
        };
        if targets.is_empty() {
            return anyhow::Ok(None);
        }
        let failures = fleet.agent(node.index).call(Probe { targets }).await?;
        let lines: String = failures
            .iter()
            .map(|(target, why)| format!("\n{target}: {why}"))
            .collect();
        let remedy =
            "open those TCP ports between the hosts, or choose other addresses with node-ip";
        Ok((!failures.is_empty()).then(|| {
            Problem::new(
                "reachability",
                format!("it cannot connect to:{lines}"),
                remedy,
            )
            .on(&node.name)
        }))
    };
    listen(true).await?;
    let problems = try_join_all(site.nodes.iter().map(probe)).await?;
    listen(false).await?;
    Ok(problems.into_iter().flatten().collect())
}
