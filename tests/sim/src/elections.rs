//! Which control plane's controller manager and scheduler lead.

use crate::{Host, World, store::text};

impl World {
    /// A leader stays until it stops, or a policy gives the lease to another. Left to chance, the last control plane wins.
    pub(crate) fn elect(&mut self, cluster: usize, component: &'static str) {
        let etcd = &self.clusters[cluster];
        let candidates = Vec::from_iter((0..self.hosts.len()).filter(|&host| {
            self.served_by(host) == Some(cluster) && self.hosts[host].runs(component)
        }));
        let policy = etcd.store.get(
            "validatingadmissionpolicies",
            "",
            &format!("kbundle-elect-{component}"),
        );
        let is_chosen = |host: &&usize| {
            policy.is_some_and(|it| {
                text(&it["spec"]["validations"][0]["expression"])
                    .contains(&format!("\"{}_\"", self.hosts[**host].name))
            })
        };
        let sitting = etcd
            .leaders
            .get(component)
            .filter(|it| candidates.contains(it));
        match candidates
            .iter()
            .find(is_chosen)
            .or(sitting)
            .or(candidates.last())
            .copied()
        {
            Some(leader) => self.clusters[cluster].leaders.insert(component, leader),
            None => self.clusters[cluster].leaders.remove(component),
        };
    }

    pub(crate) fn leader(&self, cluster: usize, component: &str) -> Option<&Host> {
        Some(&self.hosts[*self.clusters[cluster].leaders.get(component)?])
    }

    /// The flag `controllers` stands for any setting with which a controller manager looks well and does no work.
    pub(crate) fn makes_pods(&self, cluster: usize) -> bool {
        let component = "kube-controller-manager";
        let pod = self
            .leader(cluster, component)
            .and_then(|it| it.pod(component));
        pod.is_some_and(|it| it.flag("controllers").is_none())
            && self.leader(cluster, "kube-scheduler").is_some()
    }
}
