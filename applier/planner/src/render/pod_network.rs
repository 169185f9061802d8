//! The default pod network: a bridge on each node, and a route to every other node's range.

use std::collections::BTreeSet;

use ipnet::IpNet;
use kbundle_protocol::{ADDRESSES, HostFile, Part, PartKind, Peers, paths};
use serde_json::json;

use super::{files, system};
use crate::{
    kube::objects::KubeNode,
    model::{DesiredState, Node},
    text,
};

/// The node's CNI configuration. `None` until the cluster has given the node its range.
pub fn bridge(node: &Node, object: &KubeNode) -> Option<Part> {
    let ranges = &object.pod_cidrs;
    let everywhere =
        |range: &IpNet| json!({"dst": if range.addr().is_ipv6() { "::/0" } else { "0.0.0.0/0" }});
    let interface = node
        .facts()
        .addresses
        .iter()
        .find(|own| own.address.addr() == node.ip());
    let config = json!({
        "cniVersion": "0.4.0",
        "name": "kbundle",
        "plugins": [
            {
                "type": "bridge",
                "bridge": kbundle_protocol::BRIDGE,
                "isGateway": true,
                "hairpinMode": true,
                // A node that joins again may get another range, while its bridge is still there.
                "forceAddress": true,
                "mtu": interface.and_then(|own| node.facts().mtus.get(&own.interface)).unwrap_or(&1500),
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
        node.runtime.cni_config.join(paths::POD_NETWORK_CONFIG),
        text::json(&config),
    );
    (!ranges.is_empty()).then(|| Part {
        kind: PartKind::PodNetwork,
        files: vec![file],
        service: None,
    })
}

pub fn address_note(node: &Node) -> serde_json::Value {
    let addresses: Vec<_> = node.networks().map(|own| own.address.addr()).collect();
    json!({"metadata": {"annotations": {ADDRESSES: files::joined(&addresses)}}})
}

/// Whether kbundle has given this node the default pod network.
pub fn is_on(object: &KubeNode) -> bool {
    object.annotations.contains_key(ADDRESSES)
}

/// The routes to other nodes' pods, and who may connect to this one's.
pub fn routes(desired: &DesiredState, node: &Node, peers: &Peers) -> Part {
    let (name, own) = (node.name.as_str(), &node.facts().addresses);
    let [routes, addresses] = peers.files(name, own, &desired.settings.pod_cidrs);
    let sources = BTreeSet::from_iter(desired.inventory.cluster.pod_sources.iter().copied());
    let mut part = system::upkeep_part(PartKind::PodRoutes, routes);
    part.files
        .extend([addresses, HostFile::stored(paths::POD_SOURCES, sources)]);
    part
}
