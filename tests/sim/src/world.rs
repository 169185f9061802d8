//! All simulated hosts and clusters, and who reaches which API server.

use std::net::IpAddr;

use kbundle_protocol::paths;

use crate::{Host, cluster::Etcd, fault::Injection, host::KUBELET_KUBECONFIG};

#[derive(Clone, Default)]
pub struct World {
    pub hosts: Vec<Host>,
    /// Its containers end as they start.
    pub crashing_image: Option<&'static str>,
    /// Its Node is ready, and its kubelet notices no pod.
    pub stalled_kubelet: Option<&'static str>,
    pub(crate) clusters: Vec<Etcd>,
    /// A cluster has worked, and nobody has asked to end it.
    pub(crate) has_data: bool,
    /// The command in hand may stop the cluster.
    pub(crate) may_stop: bool,
    /// What must never happen, and did.
    pub(crate) violations: Vec<String>,
    pub(crate) injection: Injection,
    /// The controllers have seen the last change.
    pub(crate) is_settled: bool,
    pub(crate) fleet: crate::fleet::Fleet,
    /// Since it was last set to nothing.
    pub traffic: crate::Traffic,
    count: u64,
}

impl World {
    pub fn host(&mut self, name: &str) -> &mut Host {
        self.is_settled = false;
        self.hosts
            .iter_mut()
            .find(|host| host.name == name)
            .expect("there is no such host")
    }

    pub fn power_on(&mut self) {
        self.is_settled = false;
        self.hosts.iter_mut().for_each(Host::power_on);
    }

    /// Only a cluster of one or two control planes may stop meanwhile.
    pub(crate) fn reboot(&mut self, index: usize) {
        let before = self.serving();
        self.hosts[index].power_off();
        for cluster in &before - &self.serving() {
            if self.clusters[cluster].members.len() > 2 {
                self.violations.push(format!(
                    "the reboot of {} stopped the cluster",
                    self.hosts[index].name
                ));
            }
        }
        self.hosts[index].power_on();
    }

    /// Gives a host a new disk. With the last copy of etcd's data, there is none left to protect.
    pub fn wipe(&mut self, name: &str) {
        self.host(name).wipe();
        self.has_data &= self.hosts.iter().any(|host| host.etcd.is_some());
    }

    /// The site gives a host another address.
    pub fn renumber(&mut self, name: &str) {
        let host = self.host(name);
        if let IpAddr::V4(ip) = host.ip {
            host.ip = std::net::Ipv4Addr::from_bits(ip.to_bits() + 20).into();
        }
    }

    /// Each member gets the address that its kubelet was set up with.
    pub fn give_former_addresses(&mut self) {
        for host in &mut self.hosts {
            host.ip = host.node_ip().unwrap_or(host.ip);
        }
    }

    /// etcd runs out of quota.
    pub fn fill_etcd(&mut self) {
        for cluster in self.serving() {
            self.clusters[cluster].is_full = true;
        }
    }

    /// Whether the last command came as far as its fault.
    pub fn was_struck(&self) -> bool {
        self.injection.fault.is_none()
    }

    pub(crate) fn unique(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    pub(crate) fn host_at(&self, ip: IpAddr) -> Option<usize> {
        self.hosts
            .iter()
            .position(|host| host.ip == ip && host.is_on)
    }

    /// The cluster that this host's own API server serves now.
    pub(crate) fn served_by(&self, host: usize) -> Option<usize> {
        self.served_by_etcd(host)
            .filter(|_| self.hosts[host].runs("kube-apiserver") && !self.hosts[host].expired.in_use)
    }

    /// The control plane that answers when this host asks for the API by its name, and has this CA.
    pub(crate) fn api_server_for(&self, host: usize, ca: &str) -> Option<usize> {
        let mut servers = self.hosts[host]
            .api_servers()
            .into_iter()
            .filter_map(|ip| self.host_at(ip));
        servers.find(|&server| {
            self.served_by(server).is_some()
                && self.hosts[server].text(paths::CLUSTER_CA) == Some(ca)
        })
    }

    /// The cluster that this host's kubelet reports to now.
    pub(crate) fn cluster_of(&self, index: usize) -> Option<usize> {
        let host = &self.hosts[index];
        let ca = host.text(paths::CLUSTER_CA).filter(|_| {
            host.kubelet_runs()
                && host.has(KUBELET_KUBECONFIG)
                && !host.expired.kubelet
                && !host.has_stale_ip()
        })?;
        self.served_by(self.api_server_for(index, ca)?)
    }

    /// The clusters that have an API server.
    pub(crate) fn serving(&self) -> std::collections::BTreeSet<usize> {
        (0..self.hosts.len())
            .filter_map(|host| self.served_by(host))
            .collect()
    }
}
