//! A host: its entry in the inventory, and what it said about itself.

use std::{net::IpAddr, ops::Index};

use kbundle_bundles::Platform;
use kbundle_manifests::inventory::{Host, Inventory, NodeName, NodeNames, Role};
use kbundle_protocol::{Facts, Membership, Stage, Unfinished};

use super::ports::KUBELET_PORT;

/// A host's place among those that answered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostId(pub usize);

impl Index<HostId> for [ObservedHost] {
    type Output = ObservedHost;

    fn index(&self, id: HostId) -> &ObservedHost {
        &self[id.0]
    }
}

impl Index<HostId> for Vec<ObservedHost> {
    type Output = ObservedHost;

    fn index(&self, id: HostId) -> &ObservedHost {
        &self[id.0]
    }
}

/// All that a run knows of a host as it begins. Everything else refers to this, and nothing changes it.
#[derive(Debug)]
pub struct ObservedHost {
    pub id: HostId,
    /// Its entry in the inventory.
    pub config: Host,
    /// Whether this run may change it. The others are control planes, there to be asked.
    pub selected: bool,
    pub platform: Platform,
    /// The address that SSH arrived on.
    pub arrival: Option<IpAddr>,
    pub facts: Facts,
    /// The least and the most seconds by which its clock can be ahead of the operator's.
    pub clock: (f64, f64),
}

impl ObservedHost {
    /// Whether its receipt says that kbundle wrote this file.
    pub fn has_own_file(&self, path: &str) -> bool {
        let paths = &self.facts.receipt.paths;
        paths.contains_key(std::path::Path::new(path))
    }

    pub fn is_control_plane(&self) -> bool {
        self.config.role == Role::ControlPlane
    }

    pub fn kubelet_runs(&self) -> bool {
        self.facts.listening_ports.contains(&KUBELET_PORT)
    }

    /// Whether it has a cluster's CA, and no join of kbundle's is unfinished.
    pub fn has_joined(&self) -> bool {
        let membership = self.facts.receipt.membership.as_ref();
        membership.is_none_or(|it| it.stage == Stage::Done) && self.facts.kubernetes.ca.is_some()
    }

    pub fn has_address(&self, ip: IpAddr) -> bool {
        self.facts
            .addresses
            .iter()
            .any(|own| own.address.addr() == ip)
    }

    /// The addresses that it was set up with as a node, and that it has lost or the inventory replaces.
    pub fn former_ips(&self) -> Vec<IpAddr> {
        let is_replaced = |ip: IpAddr| {
            self.config
                .node_ips
                .iter()
                .any(|&it| it.is_ipv6() == ip.is_ipv6() && it != ip)
        };
        let ips = self
            .facts
            .node_ips
            .iter()
            .copied()
            .filter(|_| self.has_joined());
        ips.filter(|&ip| !self.has_address(ip) || is_replaced(ip))
            .collect()
    }

    /// Whether `readdress` has work to do on it.
    pub fn is_moving(&self) -> bool {
        !self.former_ips().is_empty()
            || self.facts.receipt.unfinished.contains(&Unfinished::Address)
    }

    /// Its membership, once kbundle has brought it so far in that its name and role are fixed.
    pub fn settled_membership(&self) -> Option<&Membership> {
        let membership = self.facts.receipt.membership.as_ref();
        membership.filter(|it| it.stage != Stage::Started && self.facts.kubernetes.ca.is_some())
    }

    /// The name that its Node has or would get. `None` when the hostname cannot be one.
    pub fn node_name(&self, inventory: &Inventory) -> Option<NodeName> {
        self.node_name_as(self.settled_membership(), inventory)
    }

    pub(super) fn node_name_as(
        &self,
        settled: Option<&Membership>,
        inventory: &Inventory,
    ) -> Option<NodeName> {
        let default = || match inventory.cluster.node_names {
            NodeNames::Hostname => self.facts.hostname.clone().try_into().ok(),
            NodeNames::Ip => {
                let given = self.config.node_ips.first().copied();
                given
                    .or(self.arrival)
                    .or(self.facts.outbound)
                    .map(NodeName::from_ip)
            }
        };
        let joined = || settled?.node.clone().try_into().ok();
        self.config.name.clone().or_else(joined).or_else(default)
    }

    /// What plans and errors call it.
    pub fn name(&self, inventory: &Inventory) -> String {
        let joined = self
            .facts
            .receipt
            .membership
            .as_ref()
            .map(|it| it.node.clone());
        let planned = || self.node_name(inventory).map(|name| name.to_string());
        joined
            .or_else(planned)
            .unwrap_or_else(|| self.config.label())
    }
}
