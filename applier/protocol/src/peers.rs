//! What a node must know of the others for the default pod network. kbundle and the node's own agent work it out alike.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use crate::{HostFile, InterfaceAddress, PodRoute, is_beside, paths};

/// A Node's annotation with all of its addresses. Any that lies on another's network can carry pods' traffic.
pub const ADDRESSES: &str = "kbundle/addresses";

/// A node, as its object in the API shows it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Peer {
    pub name: String,
    pub pod_ranges: Vec<IpNet>,
    /// The Node's own first.
    pub addresses: Vec<IpAddr>,
}

impl Peer {
    /// `noted` is the text of [`ADDRESSES`].
    pub fn new(
        name: String,
        pod_ranges: Vec<IpNet>,
        mut addresses: Vec<IpAddr>,
        noted: Option<&str>,
    ) -> Self {
        addresses.extend(
            noted
                .unwrap_or_default()
                .split(',')
                .filter_map(|ip| ip.parse::<IpAddr>().ok()),
        );
        Self {
            name,
            pod_ranges,
            addresses,
        }
    }
}

/// All nodes of a cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct Peers {
    all: Vec<Peer>,
    /// The same on every node.
    addresses: HostFile,
}

impl Peers {
    pub fn new(all: Vec<Peer>) -> Self {
        let addresses = all.iter().flat_map(|it| &it.addresses).copied();
        let addresses = BTreeSet::from_iter(addresses.map(IpNet::from));
        Self {
            all,
            addresses: HostFile::stored(paths::NODE_ADDRESSES, addresses),
        }
    }

    /// The files of the node `name`, which has the addresses `own`: its routes to other nodes' pods, and all nodes' addresses.
    /// A kubelet can register with any range, so only those in `cluster_ranges` get a route.
    pub fn files(
        &self,
        name: &str,
        own: &[InterfaceAddress],
        cluster_ranges: &[IpNet],
    ) -> [HostFile; 2] {
        let mut routes = Vec::new();
        for other in self.all.iter().filter(|other| other.name != name) {
            let is_the_clusters =
                |range: &&IpNet| cluster_ranges.iter().any(|all| all.contains(*range));
            for &range in other.pod_ranges.iter().filter(is_the_clusters) {
                let mut candidates = other
                    .addresses
                    .iter()
                    .filter(|ip| ip.is_ipv6() == range.addr().is_ipv6());
                let via = candidates
                    .clone()
                    .find(|&&ip| is_beside(own, ip))
                    .or(candidates.next());
                routes.extend(via.map(|&via| PodRoute { range, via }));
            }
        }
        routes.sort_unstable();
        [
            HostFile::stored(paths::POD_ROUTES, routes),
            self.addresses.clone(),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_leads_to_the_nearest_address_and_only_into_the_clusters_range() {
        let peer = |name: &str, range: &str, noted| {
            Peer::new(
                name.into(),
                vec![range.parse().unwrap()],
                vec![[10, 9, 0, 2].into()],
                noted,
            )
        };
        let peers = [
            peer("own", "10.244.0.0/24", None),
            peer("near", "10.244.1.0/24", Some("10.0.0.2")),
            peer("greedy", "10.0.0.0/8", None),
        ];
        let own = InterfaceAddress {
            interface: "eth0".into(),
            address: "10.0.0.1/24".parse().unwrap(),
        };
        let [routes, _] =
            Peers::new(peers.to_vec()).files("own", &[own], &["10.244.0.0/16".parse().unwrap()]);
        let wanted = PodRoute {
            range: peers[1].pod_ranges[0],
            via: [10, 0, 0, 2].into(),
        };
        assert_eq!(routes, HostFile::stored(paths::POD_ROUTES, vec![wanted]));
    }
}
