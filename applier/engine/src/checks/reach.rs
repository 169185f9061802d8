//! Whether hosts can reach each other's ports. Hosts that are yet to join listen on theirs for a moment.

use std::net::SocketAddr;

use futures_util::future::join_all;
use kbundle_manifests::inventory::API_PORT;
use kbundle_protocol::{Listen, Probe};

use crate::{
    Problem,
    fleet::Fleet,
    site::{KUBELET_PORT, Node, Site, Standing},
};

const ETCD_PORTS: [u16; 2] = [2379, 2380];

/// How the agent ends its words for `ECONNREFUSED`.
const REFUSED: &str = "(os error 111)";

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
    let balancer = is_entering(from) && site.settings.record.vip.is_none();
    // etcd takes no new member while it misses one. Those in this run have shown that they live.
    let absent = site.etcd_members().filter(|member| {
        from.is_control_plane()
            && is_entering(from)
            && !member.is_learner
            && !site.nodes.iter().any(|node| member.is_at(node.ip()))
    });
    let absent = absent.flat_map(|member| {
        member
            .peer_urls
            .iter()
            .filter_map(|url| Some(url.split_once("://")?.1.to_owned()))
    });
    let registry = crate::render::registry::of(site, from).filter(|_| is_entering(from));
    addresses
        .chain(absent)
        .chain(registry.map(|registry| registry.address.endpoint.to_string()))
        .chain(balancer.then(|| site.settings.endpoint.to_string()))
        .collect()
}

pub async fn check(site: &Site<'_>, fleet: &Fleet<'_>) -> Vec<Problem> {
    let lost = |node: &Node, error| {
        Problem::new(
            "inspect",
            error,
            "bring the host back, or leave it out with --exclude",
        )
        .on(&node.name)
    };
    let listen = |open: bool| {
        join_all(site.entering().map(move |node| async move {
            let own = ports(node, node)
                .into_iter()
                .chain([KUBELET_PORT])
                .filter(|_| open);
            let addresses = own.map(|port| SocketAddr::new(node.ip(), port)).collect();
            fleet
                .agent(node.index)
                .call(Listen { addresses })
                .await
                .err()
                .map(|error| lost(node, error))
        }))
    };
    let probe = async |node: &Node<'_>| {
        let targets = Some(targets(site, node))
            .filter(|targets| !targets.is_empty() && !node.waives("reachability"))?;
        let mut failures = match fleet.agent(node.index).call(Probe { targets }).await {
            Ok(failures) => failures,
            Err(error) => return Some(lost(node, error)),
        };
        // A balancer may well turn connections away while there is no cluster behind it.
        if site.cluster.is_none() {
            let balancer = site.settings.endpoint.to_string();
            failures.retain(|target, why| *target != balancer || !why.ends_with(REFUSED));
        }
        let lines: String = failures
            .iter()
            .map(|(target, why)| format!("\n{target}: {why}"))
            .collect();
        let remedy =
            "start those hosts and open those TCP ports, or choose other addresses with node-ip";
        (!failures.is_empty()).then(|| {
            Problem::new(
                "reachability",
                format!("it cannot connect to:{lines}"),
                remedy,
            )
            .on(&node.name)
        })
    };
    let opened = listen(true).await;
    let probed = join_all(site.nodes.iter().map(probe)).await;
    [opened, probed, listen(false).await]
        .into_iter()
        .flatten()
        .flatten()
        .collect()
}
