//! A host with its facts, and the name that follows from them.

use std::net::IpAddr;

use kbundle_bundles::Platform;
use kbundle_manifests::inventory::{API_PORT, Host, Inventory, NodeName, NodeNames};
use kbundle_protocol::{Facts, Stage};

/// What a host said about itself.
#[derive(Debug, Clone)]
pub struct ObservedHost {
    pub host: Host,
    /// Whether this run may change it. The others are control planes, there to be asked.
    pub selected: bool,
    pub platform: Platform,
    pub arrival: Option<IpAddr>,
    pub facts: Facts,
    /// The least and the most seconds by which its clock can be ahead of the operator's.
    pub clock: (f64, f64),
    /// The run ends its life as a node first, and the facts are those that it will have then.
    pub is_set_aside: bool,
}

/// Those that a node holds until its pods have been ended.
const NODE_PORTS: [u16; 10] = [
    API_PORT, 2379, 2380, 2381, 10248, 10249, 10250, 10256, 10257, 10259,
];

impl ObservedHost {
    /// Describes it as it will be once it has left its cluster.
    pub fn set_aside(&mut self, inventory: &Inventory) {
        // It keeps its name, whatever its hostname has become.
        self.host.name = node_name(self, inventory);
        self.is_set_aside = true;
        let facts = &mut self.facts;
        facts.receipt.set_aside();
        facts.kubernetes = Default::default();
        facts
            .listening_ports
            .retain(|port| !NODE_PORTS.contains(port));
        facts
            .directories
            .iter_mut()
            .for_each(|it| it.has_etcd_member = false);
    }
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
pub fn node_name(observed: &ObservedHost, inventory: &Inventory) -> Option<NodeName> {
    let ObservedHost {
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

/// The name that it has in its cluster, or else the one that it would get.
pub fn name_of(host: &ObservedHost, inventory: &Inventory) -> String {
    let joined = host
        .facts
        .receipt
        .membership
        .as_ref()
        .map(|it| it.node.clone());
    let planned = || node_name(host, inventory).map(|name| name.to_string());
    joined.or_else(planned).unwrap_or_else(|| host.host.label())
}
