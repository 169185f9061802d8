//! A host with its facts, and the name that follows from them.

use std::net::IpAddr;

use kbundle_bundles::Platform;
use kbundle_manifests::inventory::{Host, Inventory, NodeName, NodeNames};
use kbundle_protocol::{Facts, Stage};

/// What a host said about itself.
#[derive(Debug, Clone)]
pub struct Observed {
    pub host: Host,
    /// Whether this run may change it. The others are control planes, there to be asked.
    pub selected: bool,
    pub platform: Platform,
    pub arrival: Option<IpAddr>,
    pub facts: Facts,
    /// The least and the most seconds by which its clock can be ahead of the operator's.
    pub clock: (f64, f64),
}

/// The name that it has in its cluster, if kbundle has brought it far enough in for that to matter.
pub fn settled_name(facts: &Facts) -> Option<NodeName> {
    let membership = facts
        .receipt
        .membership
        .as_ref()
        .filter(|it| it.stage != Stage::Started && facts.kubernetes.ca.is_some())?;
    membership.node.clone().try_into().ok()
}

/// `None` when the hostname cannot be a node's name.
pub fn node_name(observed: &Observed, inventory: &Inventory) -> Option<NodeName> {
    let Observed {
        host,
        facts,
        arrival,
        ..
    } = observed;
    host.name
        .clone()
        .or_else(|| settled_name(facts))
        .or_else(|| match inventory.cluster.node_names {
            NodeNames::Hostname => facts.hostname.clone().try_into().ok(),
            NodeNames::Ip => host
                .node_ips
                .first()
                .copied()
                .or(*arrival)
                .or(facts.outbound)
                .map(NodeName::from_ip),
        })
}
