//! Whether the floating IP suits the cluster's networks.

use kbundle_manifests::Check;

use crate::{model::DesiredState, problem::Problem};

pub const REMEDY: &str = "give floating-ip a free address on the control planes' segment";

pub fn check(desired: &DesiredState) -> Vec<Problem> {
    let Some(ip) = desired.inventory.cluster.floating_ip else {
        return Vec::new();
    };
    let (settings, mut problems) = (&desired.settings, Vec::new());
    let problem = |cause: &str| {
        Problem::new(
            Check::FloatingIp,
            format!("the floating IP {ip} {cause}"),
            REMEDY,
        )
    };
    let mut ranges = settings.pod_cidrs.iter().chain(&settings.service_cidrs);
    if ranges.any(|range| range.contains(&ip)) || settings.record.vip == Some(ip) {
        problems.push(problem("is among the cluster's own addresses"));
    }
    if settings.record.vip.is_none() && settings.endpoint.host.parse() == Ok(ip) {
        let cause =
            "the floating IP is also the nodes' endpoint, but it is held only once they work";
        problems.push(Problem::new(
            Check::FloatingIp,
            cause,
            "leave `endpoint` out: `kubeconfig` uses the floating IP by itself",
        ));
    }
    for node in &desired.nodes {
        let is_usable =
            |net: ipnet::IpNet| net.contains(&ip) && ip != net.network() && ip != net.broadcast();
        if node.host.has_address(ip) {
            problems.push(problem("is one of its own addresses").on(&node.name));
        } else if node.is_control_plane() && !node.networks().any(|own| is_usable(own.address)) {
            problems.push(problem("is no machine's address on any of its networks").on(&node.name));
        }
    }
    problems
}
