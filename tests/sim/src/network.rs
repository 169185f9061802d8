//! What the files that kbundle wrote mean for a host's traffic.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
};

use ipnet::IpNet;
use kbundle_protocol::{
    ADDRESSES, ApiName, Content, InterfaceAddress, Peer, Peers, PodRoute, Versioned, paths,
};
use serde_json::Value;

use crate::{
    Host, World,
    store::{name, text},
};

const BRIDGE: &str = "/etc/cni/net.d/10-kbundle.conflist";
const VIP_UNIT: &str = "kbundle-vip.service";

impl Host {
    pub(crate) fn address(&self) -> InterfaceAddress {
        InterfaceAddress {
            interface: "eth0".into(),
            address: IpNet::new(self.ip, 16).unwrap(),
        }
    }

    /// Where its pods get their addresses.
    pub fn pod_range(&self) -> Option<IpNet> {
        let config: Value = serde_json::from_str(self.text(BRIDGE)?).ok()?;
        config["plugins"][0]["ipam"]["ranges"][0][0]["subnet"]
            .as_str()?
            .parse()
            .ok()
    }

    pub(crate) fn forget_pod_range(&mut self) {
        self.release_path(BRIDGE.as_ref());
    }

    /// Those behind its VIP, or the one that the API's name leads to.
    pub fn api_servers(&self) -> Vec<IpAddr> {
        let unit = self.text(Path::new("/etc/systemd/system").join(VIP_UNIT));
        if let Some(unit) = unit.filter(|_| self.active.contains(VIP_UNIT)) {
            let backend = |word: &str| word.strip_prefix("--rs=")?.parse::<SocketAddr>().ok();
            return unit
                .split_whitespace()
                .filter_map(backend)
                .map(|it| it.ip())
                .collect();
        }
        let name = self
            .text(paths::API_NAME)
            .and_then(|text| serde_json::from_str::<Versioned<ApiName>>(text).ok());
        Vec::from_iter(name.map(|it| it.content.address))
    }

    /// Whether it sends what is for the other's pods to the other.
    pub(crate) fn has_route_to(&self, other: &Self) -> bool {
        let routes = self
            .text(paths::POD_ROUTES)
            .and_then(|text| serde_json::from_str::<Versioned<Vec<PodRoute>>>(text).ok());
        let route = other.pod_range().map(|range| PodRoute {
            range,
            via: other.ip,
        });
        self.ip == other.ip
            || routes
                .zip(route)
                .is_some_and(|(routes, route)| routes.content.contains(&route))
    }
}

impl World {
    /// Does what each agent does that can follow the Nodes of its cluster, which `clusters` gives by host.
    pub(crate) fn learn_routes(&mut self, clusters: &[Option<usize>]) {
        let peer = |node: &Value| {
            let range = text(&node["spec"]["podCIDRs"][0])
                .parse()
                .into_iter()
                .collect();
            let address = text(&node["status"]["addresses"][0]["address"])
                .parse()
                .into_iter()
                .collect();
            let noted = node["metadata"]["annotations"][ADDRESSES].as_str();
            Peer::new(name(node).to_owned(), range, address, noted)
        };
        for (index, cluster) in self.clusters.iter().enumerate() {
            let store = &cluster.store;
            let mut bindings = store.all("clusterrolebindings");
            if !clusters.contains(&Some(index))
                || !bindings.any(|it| it["subjects"][0]["name"] == "system:nodes")
            {
                continue;
            }
            let mut peers = Arc::<[Peer]>::from_iter(store.all("nodes").map(peer));
            // Hosts that share the list need not compare it.
            if let Some(known) = self.hosts.iter().find(|it| it.peers == peers) {
                peers = known.peers.clone();
            }
            let mut all = None;
            for (host, _) in self
                .hosts
                .iter_mut()
                .zip(clusters)
                .filter(|it| *it.1 == Some(index))
            {
                let follows = host.active.contains("kbundle-upkeep.service")
                    && host.has(paths::POD_SOURCES)
                    && store.get("nodes", "", &host.name).is_some();
                if follows && !Arc::ptr_eq(&host.peers, &peers) {
                    let ranges = ["10.244.0.0/14".parse().unwrap()];
                    for file in all.get_or_insert_with(|| Peers::new(peers.to_vec())).files(
                        &host.name,
                        &[host.address()],
                        &ranges,
                    ) {
                        if let Content::Text { text, .. } = file.content {
                            host.write(file.path, text.expose());
                        }
                    }
                    host.peers = peers.clone();
                }
            }
        }
    }

    /// The host that gets a host's packets for a pod.
    pub(crate) fn route(&self, from: usize, pod: IpAddr) -> Option<&Host> {
        let has_it =
            |to: &&Host| to.is_on && to.pod_range().is_some_and(|range| range.contains(&pod));
        self.hosts
            .iter()
            .filter(has_it)
            .find(|to| self.hosts[from].has_route_to(to))
    }

    /// From a pod, whose answers need a route too.
    pub(crate) fn pod_reaches(&self, from: usize, pod: IpAddr) -> bool {
        self.route(from, pod)
            .is_some_and(|to| to.has_route_to(&self.hosts[from]))
    }
}
