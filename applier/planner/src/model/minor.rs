//! What differs between the Kubernetes minors that kbundle supports. Only the builder's default versions are elsewhere, in
//! `manifests/src/manifest`.

use semver::Version;

#[derive(Debug, Clone, Copy)]
pub struct Minor(u64);

impl Minor {
    pub fn of(version: &Version) -> Self {
        Self(version.minor)
    }

    /// Whether `kubeadm upgrade` can leave kube-proxy and CoreDNS for later.
    pub fn has_addon_phase(self) -> bool {
        self.0 >= 32
    }

    /// Whether the kubelet heeds `resolvConf` in a drop-in.
    pub fn reads_resolver_from_drop_ins(self) -> bool {
        self.0 >= 32
    }

    /// Whether `kubeadm join` adds the etcd member before the kubelet's bootstrap, by default.
    pub fn joins_etcd_early(self) -> bool {
        self.0 >= 33
    }

    /// Whether the kubelet refuses cgroup v1 by default.
    pub fn refuses_cgroup_v1(self) -> bool {
        self.0 >= 35
    }

    /// Whether the kubelet has an image pulled again unless it has a record of who may use it.
    pub fn verifies_image_credentials(self) -> bool {
        self.0 >= 35
    }

    /// kubeadm's own feature gates that are gone. Its upgrade keeps them, and its other commands then refuse the configuration.
    pub fn removed_gates(self) -> impl Iterator<Item = &'static str> {
        let gates = [
            (33, "EtcdLearnerMode"),
            (35, "WaitForAllControlPlaneComponents"),
            (36, "ControlPlaneKubeletLocalMode"),
            (37, "NodeLocalCRISocket"),
            (37, "PublicKeysECDSA"),
        ];
        gates
            .into_iter()
            .filter(move |(since, _)| self.0 >= *since)
            .map(|(_, gate)| gate)
    }

    /// Whether the kubelet still takes cAdvisor's flags.
    pub fn has_cadvisor_flags(self) -> bool {
        self.0 < 37
    }

    /// The minor that a kubelet cannot skip on its way from this one to `target`.
    /// Only 1.35's kubeadm takes `--pod-infra-container-image` out of a node's flags, and later kubelets refuse it.
    pub fn stop_before(self, target: Self) -> Option<u64> {
        (self.0 < 35 && 35 < target.0).then_some(35)
    }

    /// Whether kubeadm's preflight checks insist on this command.
    pub fn requires(self, command: &str) -> bool {
        match command {
            "conntrack" => self.0 < 32,
            "ip" | "iptables" | "nsenter" => self.0 < 33,
            "cp" | "losetup" => self.0 >= 33,
            _ => false,
        }
    }
}
