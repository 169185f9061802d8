//! Which ports each host must reach on the others.

use std::net::SocketAddr;

use kbundle_manifests::inventory::API_PORT;

use crate::{
    kube::{ETCD_PORT, etcd::PEER_PORT},
    model::{DesiredState, JoinState, KUBELET_PORT, Node},
    render::{guards, registry},
};

const ETCD_PORTS: [u16; 2] = [ETCD_PORT, PEER_PORT];

fn is_entering(node: &Node) -> bool {
    node.selected && node.join_state != JoinState::Member
}

/// The ports on `to` that `from` uses.
pub fn ports(from: &Node, to: &Node) -> Vec<u16> {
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

pub fn targets(desired: &DesiredState, from: &Node) -> Vec<String> {
    let takes_part = |node: &Node| is_entering(node) || node.join_state == JoinState::Member;
    let is_new_pair = |to: &&Node| {
        to.id() != from.id()
            && takes_part(from)
            && takes_part(to)
            // Its ports open only in the run.
            && !(is_entering(to) && guards::opens_firewall(to))
            && (is_entering(from) || is_entering(to))
    };
    let addresses = desired.nodes.iter().filter(is_new_pair).flat_map(|to| {
        let served = |port: &u16| is_entering(to) || to.facts().listening_ports.contains(port);
        ports(from, to)
            .into_iter()
            .filter(served)
            .map(|port| SocketAddr::new(to.ip(), port).to_string())
            .collect::<Vec<_>>()
    });
    let balancer = is_entering(from) && desired.settings.record.vip.is_none();
    // etcd takes no new member while it misses one. Those in this run have shown that they live.
    let absent = desired.etcd_members().filter(|member| {
        from.is_control_plane()
            && is_entering(from)
            && !member.is_learner
            && !desired.nodes.iter().any(|node| member.is_at(node.ip()))
    });
    let absent = absent.flat_map(|member| {
        member
            .peer_urls
            .iter()
            .filter_map(|url| Some(url.split_once("://")?.1.to_owned()))
    });
    let registry = registry::of(desired, from).filter(|_| is_entering(from));
    addresses
        .chain(absent)
        .chain(registry.map(|registry| registry.address.endpoint.to_string()))
        .chain(balancer.then(|| desired.settings.endpoint.to_string()))
        .collect()
}

/// What to do about the targets that a host could not reach.
pub fn remedy<'a>(desired: &DesiredState, unreached: impl Iterator<Item = &'a String>) -> String {
    let allow = |target: &String| {
        let target: SocketAddr = target.parse().ok()?;
        let node = desired.nodes.iter().find(|it| it.ip() == target.ip())?;
        let has_ufw = node.facts().active_units.contains("ufw.service");
        has_ufw.then(|| format!("\non {}: ufw allow {}/tcp", node.name, target.port()))
    };
    let commands: String = unreached.filter_map(allow).collect();
    format!(
        "start those hosts and open those TCP ports, or choose other addresses with node-ip{commands}"
    )
}
