//! What a probe can find.

use std::fmt;

use kbundle_manifests::Check;
use kbundle_planner::{Problem, kube::kube_proxy, model::Node};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hop {
    Room,
    Start,
    Address,
    KubeProxy,
    Service,
    Peer,
    Inbound,
    Name,
    Scheduling,
    Admission,
}

impl Hop {
    pub fn remedy(self) -> &'static str {
        match self {
            Self::Room => {
                "make room for one more pod there, or go without the proof with --skip-check probe; then run `kbundle apply`"
            }
            Self::Start => {
                "likely the runtime or the CNI configuration: see `journalctl -u containerd -u kubelet` there, and `merge.containerd` in the inventory; then run `kbundle apply`"
            }
            Self::Address => {
                "likely another CNI configuration comes first, or is from an earlier cluster: move it away, then run `kbundle apply`"
            }
            Self::KubeProxy => kube_proxy::REMEDY,
            Self::Service => {
                "likely a firewall that rejects forwarded traffic, or kube-proxy's rules: see `iptables -S FORWARD` and `nft list ruleset` there, and allow the pod range; then run `kbundle apply`"
            }
            Self::Peer | Self::Inbound => {
                "likely a missing route, or a firewall on either node or between them: allow traffic between the pod ranges, and run `kbundle apply` for all nodes"
            }
            Self::Name => {
                "likely CoreDNS's configuration, or the kubelet's clusterDNS: check `corefile` in the inventory and `kubectl -n kube-system logs -l k8s-app=kube-dns`; then run `kbundle apply`"
            }
            Self::Admission => {
                "let `kbundle-probe-*` in kube-system pass the site's rules, or go without the proof with --skip-check probe; then run `kbundle apply`"
            }
            Self::Scheduling => {
                "likely the settings of the controller manager or the scheduler: check them in the inventory, and their logs in /var/log/pods; then run `kbundle apply`"
            }
        }
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Room => "the change cannot be proven there",
            Self::Start => "a pod does not start there",
            Self::Address => "a pod there gets an address outside the Node's range",
            Self::KubeProxy => "kube-proxy is not running steadily there",
            Self::Service => "a pod there cannot reach a Service",
            Self::Peer => "a pod there cannot reach a pod on another node",
            Self::Inbound => "other nodes cannot reach a pod there",
            Self::Name => "a pod there cannot resolve a Service's name",
            Self::Admission => "the new settings cannot be tried, as admission refuses the probe's Deployment or its pod",
Self::Scheduling => "the control plane runs no new workload",
        })
    }
}

/// The hop that failed.
#[derive(Debug, thiserror::Error)]
#[error("{hop}: {cause}")]
pub struct Failure {
    pub hop: Hop,
    pub cause: String,
}

impl Failure {
    pub fn new(hop: Hop, cause: impl fmt::Display) -> Self {
        Self {
            hop,
            cause: cause.to_string(),
        }
    }
}

/// What could not be shown, through no fault of the node's.
#[derive(Debug, thiserror::Error)]
pub enum Gap {
    #[error("it has no room for the probe's pod: {0}")]
    Full(String),
    #[error(
        "{0}, as other nodes have no route to its pods yet; it is cordoned until a run includes them all"
    )]
    Unrouted(Hop),
}

impl Gap {
    /// A line for the end of a run.
    pub fn on(&self, node: &Node) -> String {
        format!("{} is not proven: {self}", node.name)
    }
}

/// A probe's error, where no step reports it.
pub fn problem(error: &anyhow::Error) -> Problem {
    let hop = error.downcast_ref::<Failure>().map(|failure| failure.hop);
    Problem::new(
        Check::Probe,
        error,
        hop.map_or("put that right, and see `kbundle status`", Hop::remedy),
    )
}
