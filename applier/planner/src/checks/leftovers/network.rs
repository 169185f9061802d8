//! Routes, rules, interfaces and name servers that would take the cluster's traffic elsewhere.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

use super::{forwarding, policy_routing, problem};
use crate::{
    model::{DesiredState, Node},
    problem::Problem,
};

/// Where Kubespray and upstream's manifest put a node's DNS cache.
const NODE_LOCAL_DNS: [Ipv4Addr; 2] = [
    Ipv4Addr::new(169, 254, 25, 10),
    Ipv4Addr::new(169, 254, 20, 10),
];

/// Whether a network add-on names its interfaces so.
pub fn is_a_pod_networks(interface: &str) -> bool {
    let names = [
        "cilium_",
        "flannel",
        "kube-bridge",
        "nodelocaldns",
        "tunl",
        "vxlan.calico",
        "vxlan-v6.calico",
        "weave",
    ];
    names.iter().any(|name| interface.starts_with(name))
}

pub fn check(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    let (facts, settings) = (node.facts(), &desired.settings);
    let (left, pods) = (&facts.leftovers, &settings.pod_cidrs);
    let vip = settings.record.vip.map(IpNet::from);
    let is_virtual = |range: &IpNet| {
        settings
            .service_cidrs
            .iter()
            .chain(&vip)
            .any(|it| it.contains(range))
    };
    let mut found = Vec::new();

    for route in &left.routes {
        let traffic = if pods
            .iter()
            .any(|range| range.contains(route) && range != route)
        {
            "pods' traffic"
        } else if left.dead_ends.contains(route) && is_virtual(route) {
            "the traffic to Services or the VIP"
        } else {
            continue;
        };
        found.push(problem(
            format!("its route to {route} would take {traffic}"),
            format!("remove it there, and from whatever makes it at boot:\nip route del {route}"),
        ));
    }
    for ((rules, routes), is_ipv6) in left.policy_routing.iter().zip([false, true]) {
        for range in pods.iter().filter(|it| it.addr().is_ipv6() == is_ipv6) {
            found.extend(policy_routing::diverts(rules, routes, *range).map(|priority| {
                let (family, before) = (if is_ipv6 { "-6 " } else { "" }, priority.saturating_sub(1));
                problem(
                    format!("its routing rule {priority} would take pods' traffic"),
                    format!("add this rule there, and to whatever makes that one at boot:\nip {family}rule add to {range} lookup main priority {before}"),
                )
            }));
        }
    }
    let opens_iptables = settings.has_default_network() && facts.commands.contains("iptables");
    for (chain, commands) in forwarding::closed(&left.ruleset, pods, opens_iptables) {
        found.push(problem(
            format!("the nftables chain {chain} would drop pods' traffic"),
            format!("add these rules there, and to the file that loads that chain:{commands}"),
        ));
    }
    for iptables in &left.stale_iptables {
        found.push(problem(
            format!("{iptables} holds an earlier cluster's rules for Services"),
            format!(
                "reboot it, or run there:\n{iptables}-save | grep -v KUBE- | {iptables}-restore"
            ),
        ));
    }
    let is_a_clusters = |server: &&IpAddr| {
        is_virtual(&IpNet::from(**server))
            || (NODE_LOCAL_DNS.iter().any(|it| it == *server) && !node.host.has_address(**server))
    };
    for server in facts.resolver.servers.iter().filter(is_a_clusters) {
        found.push(problem(
            format!("its name server {server} is a cluster's, so CoreDNS would forward to itself or to nothing"),
            "take it out of /etc/resolv.conf there, and out of whatever writes that file".to_owned(),
        ));
    }
    found
}
