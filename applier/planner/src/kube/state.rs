//! What a cluster says of itself.

use std::collections::BTreeSet;

use semver::Version;
use serde_json::Value;

use super::{
    admission, dns, etcd, kube_proxy,
    objects::{self, KubeNode},
    record::Record,
};

#[derive(Debug, Clone, Default)]
pub struct ClusterState {
    /// As PEM.
    pub ca: String,
    /// kubeadm's ClusterConfiguration.
    pub config: Value,
    /// The server that joining nodes are sent to.
    pub server: String,
    /// `None` for a cluster that kbundle neither created nor adopted.
    pub record: Option<Record>,
    pub loaded: super::Loaded,
    pub nodes: Vec<KubeNode>,
    /// `None` when etcd is not the control planes' own.
    pub etcd: Option<Vec<etcd::Member>>,
    /// It has run out of quota, and refuses every write until its alarm is cleared.
    pub etcd_is_full: bool,
    pub corefile: Option<String>,
    /// CoreDNS's Deployment.
    pub dns: Option<Value>,
    pub dns_servers: Vec<dns::Server>,
    pub dns_has_budget: bool,
    /// Kubelets may read every Node.
    pub shares_nodes: bool,
    /// The names of kbundle's admission policies.
    pub policies: BTreeSet<String>,
    pub daemon_sets: Vec<Value>,
    /// The control planes' static pods.
    pub components: Vec<Value>,
    /// kube-proxy's configuration, or the one from before a change that is unfinished.
    pub kube_proxy: Option<Value>,
    /// Credentials that a killed run left.
    pub has_leftovers: bool,
}

impl ClusterState {
    pub fn dns_is_ready(&self) -> bool {
        self.dns
            .as_ref()
            .is_none_or(|dns| objects::has_ready_replica(dns) && objects::has_rolled_out(dns))
    }

    /// Whether CoreDNS has another Corefile, or was cut off from starting pods for this one.
    pub fn needs_corefile(&self, wanted: &str) -> bool {
        let (Some(found), Some(dns)) = (&self.corefile, &self.dns) else {
            return false;
        };
        let in_use = &dns["spec"]["template"]["metadata"]["annotations"][dns::IN_USE];
        found != wanted || (self.record.is_some() && *in_use != dns::digest(wanted))
    }

    /// The version that kubeadm last created or upgraded it with.
    pub fn version(&self) -> Option<Version> {
        objects::version(self.config["kubernetesVersion"].as_str()?)
    }

    /// Each node that runs this component of the control plane, with its version.
    pub fn versions_of(&self, component: &str) -> Vec<(&str, Version)> {
        let pods = self
            .components
            .iter()
            .filter(|pod| pod["metadata"]["labels"]["component"] == component)
            .map(|pod| &pod["spec"]);
        pods.filter_map(|spec| {
            Some((
                spec["nodeName"].as_str()?,
                objects::version(spec["containers"][0]["image"].as_str()?)?,
            ))
        })
        .collect()
    }

    pub fn kube_proxy_set(&self) -> Option<&Value> {
        let is_it = |set: &&Value| {
            set["metadata"]["name"] == kube_proxy::NAME
                && set["metadata"]["namespace"] == "kube-system"
        };
        self.daemon_sets.iter().find(is_it)
    }

    pub fn kube_proxy_is_midway(&self) -> bool {
        self.kube_proxy_set().and_then(kube_proxy::former).is_some()
    }

    /// Whether a node of this name was removed, and may not register.
    pub fn is_fenced(&self, node: &str) -> bool {
        self.policies.contains(&admission::fence_name(node))
    }

    pub fn node(&self, name: &str) -> Option<&KubeNode> {
        self.nodes.iter().find(|node| node.name == name)
    }
}
