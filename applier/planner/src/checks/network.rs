//! Whether the cluster's ranges fit each other and the hosts' networks.

use ipnet::IpNet;
use kbundle_manifests::Check;

use crate::{
    model::{DesiredState, JoinState, Node},
    problem::Problem,
};

pub(super) fn overlap(one: IpNet, other: IpNet) -> bool {
    one.contains(&other.network()) || other.contains(&one.network())
}

fn ranges(desired: &DesiredState) -> Vec<(&'static str, IpNet)> {
    let settings = &desired.settings;
    let pods = settings.pod_cidrs.iter().map(|&range| ("pod-cidr", range));
    let services = settings
        .service_cidrs
        .iter()
        .map(|&range| ("service-cidr", range));
    pods.chain(services)
        .chain(settings.record.vip.map(|vip| ("vip", vip.into())))
        .collect()
}

pub fn check(desired: &DesiredState) -> Vec<Problem> {
    let settings = &desired.settings;
    let mut problems = Vec::new();
    let pod_bits = |range: &IpNet| {
        if range.addr().is_ipv6() { 64 } else { 24u8 }.checked_sub(range.prefix_len())
    };
    let nodes = desired.cluster.map_or(0, |cluster| cluster.nodes.len())
        + desired
            .joining()
            .filter(|node| node.object.is_none())
            .count();
    let own_mask = desired
        .inventory
        .cluster
        .controller_manager
        .args
        .keys()
        .any(|flag| flag.as_str().starts_with("node-cidr-mask-size"));
    for range in settings
        .pod_cidrs
        .iter()
        .filter(|_| settings.is_created() && settings.has_default_network() && !own_mask)
    {
        let room = pod_bits(range).map_or(0, |bits| 1usize << bits.min(20));
        if room < nodes && desired.joining().next().is_some() {
            let cause =
                format!("pod-cidr {range} has room for {room} nodes, and there are {nodes}");
            problems.push(Problem::new(
                Check::PodNetwork,
                cause,
                "each node takes a /24 (a /64 in IPv6): choose a larger range",
            ));
        }
    }
    if desired.cluster.is_some() {
        return problems;
    }

    let ranges = ranges(desired);
    for (index, &(key, range)) in ranges.iter().enumerate() {
        for &(other_key, other) in ranges[index + 1..]
            .iter()
            .filter(|(_, other)| overlap(range, *other))
        {
            problems.push(Problem::new(
                Check::Overlap,
                format!("{key} {range} overlaps {other_key} {other}"),
                "choose ranges that lie apart",
            ));
        }
    }
    let families = settings.families();
    if !settings
        .pod_cidrs
        .iter()
        .map(|range| range.addr().is_ipv6())
        .eq(families.iter().copied())
    {
        problems.push(Problem::new(
            Check::Families,
            "pod-cidr and service-cidr differ in their IP families",
            "give both the same, in the same order",
        ));
    }
    if let Some(vip) = settings
        .record
        .vip
        .filter(|vip| vip.is_ipv6() != families[0])
    {
        problems.push(Problem::new(
            Check::Families,
            format!("the VIP {vip} is not in the cluster's first IP family"),
            "choose one that is",
        ));
    }
    problems
}

pub fn check_node(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    if node.join_state != JoinState::Fresh {
        return Vec::new();
    }
    let mut problems = Vec::new();
    for (key, range) in ranges(desired) {
        if let Some(own) = node
            .networks()
            .find(|own| overlap(range, own.address.trunc()))
        {
            let (interface, address) = (&own.interface, own.address.addr());
            if super::leftovers::is_a_pod_networks(interface) {
                problems.push(Problem::new(
                    Check::Leftovers,
                    format!("an earlier pod network's {interface} has the address {address}, in {key} {range}"),
                    format!("reboot it, or run there:\nip address flush dev {interface}"),
                ));
                continue;
            }
            let cause = format!(
                "{key} {range} overlaps the network {} on {}",
                own.address.trunc(),
                own.interface
            );
            problems.push(Problem::new(
                Check::Overlap,
                cause,
                format!("set {key} to a range that the site does not use"),
            ));
        }
    }
    let others = desired.nodes.iter().filter(|peer| peer.id() != node.id());
    let others = others.map(|peer| {
        (
            peer.name.as_str(),
            peer.networks()
                .map(|own| own.address.addr())
                .collect::<Vec<_>>(),
        )
    });
    let objects = desired
        .cluster
        .into_iter()
        .flat_map(|cluster| &cluster.nodes);
    let objects = objects.filter(|object| {
        !desired
            .nodes
            .iter()
            .any(|peer| peer.name.as_str() == object.name)
    });
    let mut peers = others.chain(objects.map(|object| (&*object.name, object.peer().addresses)));
    let is_far =
        |(_, ips): &(&str, Vec<_>)| !ips.is_empty() && !ips.iter().any(|&ip| node.is_beside(ip));
    if let Some((far, _)) = peers
        .find(is_far)
        .filter(|_| desired.settings.has_default_network())
    {
        problems.push(Problem::new(
            Check::PodNetwork,
            format!("{far} is on none of its networks, and the default pod network needs all nodes on one"),
            "put the hosts on one network, or set pod-network = \"none\" and install another",
        ));
    }
    problems
}
