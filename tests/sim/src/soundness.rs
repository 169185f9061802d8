//! What a working cluster is, judged from the model and not by the engine.

use std::collections::BTreeSet;

use serde_json::json;

use crate::{
    Release, World, controllers,
    store::{SYSTEM, name},
};

impl World {
    /// Of three members or more, one may restart only while the others have a majority.
    pub(crate) fn note_etcd_restart(&mut self, host: usize) {
        let Some(data) = self.hosts[host].etcd else {
            return;
        };
        let all = self.clusters[data.cluster].members.len();
        let others = self
            .running_members(data.cluster)
            .filter(|it| it.id != data.member)
            .count();
        if all > 2 && others <= all / 2 {
            self.violations.push(format!(
                "etcd on {} was restarted without a quorum of others",
                self.hosts[host].name
            ));
        }
    }

    /// Whether an API server answers.
    pub fn serves(&mut self) -> bool {
        self.settle();
        !self.serving().is_empty()
    }

    /// Stores something as a user of the cluster would.
    pub fn write_data(&mut self, name: &str) {
        let cluster = self.serving().pop_first().expect("no cluster serves");
        self.clusters[cluster]
            .store
            .put("configmaps", "default", name, json!({}));
        let server = (0..self.hosts.len())
            .find(|&it| self.served_by(it) == Some(cluster))
            .unwrap();
        let secret = json!({"key": self.hosts[server].writing_key()});
        self.clusters[cluster]
            .store
            .put("secrets", "default", name, secret);
    }

    /// As `kubectl apply` would.
    pub fn put(&mut self, plural: &str, namespace: &str, name: &str, object: serde_json::Value) {
        let cluster = self.serving().pop_first().expect("no cluster serves");
        self.clusters[cluster]
            .store
            .put(plural, namespace, name, object);
        self.is_settled = false;
    }

    /// As `kubectl delete` would.
    pub fn delete(&mut self, plural: &str, namespace: &str, name: &str) {
        let cluster = self.serving().pop_first().expect("no cluster serves");
        self.clusters[cluster]
            .store
            .delete(plural, namespace, name)
            .expect("there is no such object");
        self.is_settled = false;
    }

    pub fn has_datum(&self, name: &str) -> bool {
        self.serving().into_iter().any(|it| {
            self.clusters[it]
                .store
                .get("configmaps", "default", name)
                .is_some()
        })
    }

    /// What keeps the add-on from being this release's, with nothing left of another's.
    pub(crate) fn addon_defects(&self, release: Release) -> Vec<String> {
        let (version, store) = (
            release.kubernetes(),
            &self.clusters[self.serving().pop_first().unwrap()].store,
        );
        let maps = Vec::from_iter(
            store
                .all("configmaps")
                .map(name)
                .filter(|it| it.starts_with("web-")),
        );
        let runs = store.all("pods").any(|pod| {
            pod["metadata"]["labels"]["release"] == version && controllers::is_ready(pod)
        });
        Vec::from_iter(
            (!runs || maps != [format!("web-{version}")])
                .then(|| format!("the add-on has {maps:?}, and runs: {runs}")),
        )
    }

    /// All that keeps these hosts from being a working cluster, of this release if one is given.
    pub fn defects(&mut self, names: &[&str], release: Option<Release>) -> Vec<String> {
        self.settle();
        let serving = self.serving();
        let (Some(&cluster), 1) = (serving.first(), serving.len()) else {
            return vec![format!("{} clusters serve", serving.len())];
        };
        let store = &self.clusters[cluster].store;
        let hosts = Vec::from_iter(
            self.hosts
                .iter()
                .enumerate()
                .filter(|(_, host)| names.contains(&&*host.name)),
        );
        let control_planes = BTreeSet::from_iter(
            hosts
                .iter()
                .filter(|(_, host)| host.name.starts_with("cp"))
                .map(|(_, host)| host.ip),
        );
        let mut defects = Vec::new();
        for &(index, host) in &hosts {
            let Some(node) = store
                .get("nodes", "", &host.name)
                .filter(|_| self.cluster_of(index) == Some(cluster))
            else {
                defects.push(format!("{} is not in the cluster", host.name));
                continue;
            };
            let is_control_plane = control_planes.contains(&host.ip);
            let has_version = |release: Release| {
                host.release() == Some(release)
                    && host.components().all(|(name, pod)| {
                        name == "etcd" || pod.image.ends_with(release.kubernetes())
                    })
            };
            let has_proxy = |pod: &&serde_json::Value| {
                name(pod).starts_with("kube-proxy") && pod["spec"]["nodeName"] == *host.name
            };
            let checks = [
                (controllers::is_ready(node), "is not ready"),
                (node["spec"]["unschedulable"] != true, "is cordoned"),
                (
                    node["spec"]["podCIDRs"][0] == json!(host.pod_range()),
                    "gives pods another range than its Node's",
                ),
                (
                    hosts.iter().all(|(_, other)| host.has_route_to(other)),
                    "lacks a route to another node's pods",
                ),
                (
                    store
                        .all("pods")
                        .find(has_proxy)
                        .is_some_and(controllers::is_ready),
                    "has no kube-proxy",
                ),
                (
                    !is_control_plane || self.served_by(index) == Some(cluster),
                    "does not serve the API",
                ),
                (
                    is_control_plane
                        || control_planes.is_subset(&host.api_servers().into_iter().collect()),
                    "lacks a control plane behind its VIP",
                ),
                (
                    release.is_none()
                        || host
                            .pod("kube-controller-manager")
                            .is_none_or(|it| it.flag("controllers").is_none()),
                    "would make no pods as the leader",
                ),
                (
                    host.expired == Default::default(),
                    "has an expired certificate",
                ),
                (release.is_none_or(has_version), "runs another release"),
                (
                    release.is_none() || host.receipt.unfinished.is_empty(),
                    "has an unfinished change",
                ),
            ];
            defects.extend(
                checks
                    .iter()
                    .filter(|(holds, _)| !holds)
                    .map(|(_, defect)| format!("{} {defect}", host.name)),
            );
        }
        defects.extend((!self.makes_pods(cluster)).then(|| "no controller makes pods".to_owned()));
        defects.extend(
            self.clusters[cluster]
                .is_full
                .then(|| "etcd is full".to_owned()),
        );
        let dns = store.get("deployments", SYSTEM, "coredns");
        defects.extend(
            dns.is_none_or(|it| it["status"]["readyReplicas"] == 0)
                .then(|| "there is no DNS".to_owned()),
        );
        // It waits for a run that includes every Node.
        let is_whole = store.all("nodes").all(|it| names.contains(&name(it)));
        let proxy = store
            .get("daemonsets", SYSTEM, "kube-proxy")
            .filter(|_| is_whole);
        let image =
            proxy.and_then(|it| it["spec"]["template"]["spec"]["containers"][0]["image"].as_str());
        defects.extend(
            (release
                .zip(image)
                .is_some_and(|(release, image)| !image.ends_with(release.kubernetes())))
            .then(|| "kube-proxy is of another release".to_owned()),
        );
        let has_credentials = store
            .all("secrets")
            .any(|it| name(it).starts_with("bootstrap-token") || name(it) == "kubeadm-certs");
        defects.extend(
            (has_credentials && release.is_some()).then(|| "join credentials are left".to_owned()),
        );
        defects
    }
}
