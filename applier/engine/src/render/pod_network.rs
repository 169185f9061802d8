//! The default pod network: a bridge on each node, and a route to every other node's range.

use kbundle_protocol::{HostFile, Part, PodRoute, paths};
use serde_json::json;

use super::{kept, system};
use crate::{cluster::objects::KubeNode, site::Node};

/// `None` until the cluster has given the node its range.
pub fn bridge(node: &Node, object: &KubeNode) -> Option<Part> {
    let ranges = &object.spec.pod_cidrs;
    let everywhere = |range: &ipnet::IpNet| json!({"dst": if range.addr().is_ipv6() { "::/0" } else { "0.0.0.0/0" }});
    let interface = node
        .facts
        .addresses
        .iter()
        .find(|own| own.address.addr() == node.ip());
    let config = json!({
        "cniVersion": "0.4.0",
        "name": "kbundle",
        "plugins": [
            {
                "type": "bridge",
                "bridge": "cni0",
                "isGateway": true,
                "hairpinMode": true,
                "mtu": interface.and_then(|own| node.facts.mtus.get(&own.interface)).unwrap_or(&1500),
                "ipam": {
                    "type": "host-local",
                    // Leases die with the pods that hold them, so a power cut leaks none.
                    "dataDir": "/run/cni/networks",
                    "ranges": ranges.iter().map(|range| json!([{"subnet": range}])).collect::<Vec<_>>(),
                    "routes": ranges.iter().map(everywhere).collect::<Vec<_>>(),
                },
            },
            {"type": "portmap", "capabilities": {"portMappings": true}},
        ],
    });
    let file = HostFile::private(
        node.runtime.cni_config.join("10-kbundle.conflist"),
        super::json(&config),
    );
    (!ranges.is_empty()).then(|| Part {
        name: super::POD_NETWORK.to_owned(),
        files: vec![file],
        service: None,
    })
}

pub fn routes(node: &Node, objects: &[KubeNode]) -> Part {
    let mut routes = Vec::new();
    for other in objects
        .iter()
        .filter(|other| other.metadata.name != node.name.as_str())
    {
        for &range in &other.spec.pod_cidrs {
            let via = other
                .ips()
                .into_iter()
                .find(|ip| ip.is_ipv6() == range.addr().is_ipv6());
            routes.extend(via.map(|via| PodRoute { range, via }));
        }
    }
    routes.sort();
    system::upkeep_part(super::POD_ROUTES, kept(paths::POD_ROUTES, routes))
}
