//! What a host's network must look like, and what it looks like now.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// The kernel state that a reboot loses and the agent's network service puts back.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Network {
    /// The node's own addresses, one for each family. Routes leave by their interfaces, with them as source.
    pub node_ips: Vec<IpAddr>,
    /// Ranges that only exist as NAT rules (the VIP, Services). Without a route, `connect` fails before any rule applies.
    pub virtual_ranges: Vec<IpNet>,
    /// The other nodes' pod ranges.
    pub pod_routes: Vec<PodRoute>,
    /// The cluster's pod ranges. Traffic from them to anywhere else takes the node's address.
    pub masquerade: Vec<IpNet>,
    /// Besides pods, who may open a connection to a pod's address. `None` is anyone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_sources: Option<Vec<IpNet>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodRoute {
    pub range: IpNet,
    pub via: IpAddr,
}

/// An address on one of the host's interfaces.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct InterfaceAddress {
    pub interface: String,
    /// The address with its network's prefix length.
    pub address: IpNet,
}

impl InterfaceAddress {
    /// Whether another machine could reach it.
    pub fn is_routable(&self) -> bool {
        let ip = self.address.addr();
        !ip.is_loopback() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// Whether it is on one of the site's networks, and not on one of the cluster's.
    pub fn is_the_sites(&self) -> bool {
        self.is_routable() && ![crate::BRIDGE, "kube-ipvs0"].contains(&&*self.interface)
    }
}

/// Whether another host's address is on one of the networks of `own`. One that both have, like Docker's bridge, is not.
pub fn is_beside(own: &[InterfaceAddress], ip: IpAddr) -> bool {
    let networks = || {
        own.iter()
            .filter(|it| it.is_the_sites())
            .map(|it| it.address)
    };
    networks().any(|it| it.contains(&ip)) && !networks().any(|it| it.addr() == ip)
}
