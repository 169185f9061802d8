//! The changes that a host remembers having begun.

use serde::{Deserialize, Serialize};

/// A change to a working node that has begun and not ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unfinished {
    Adoption,
    /// `kubeadm upgrade` of its control plane.
    ControlPlane,
    Settings,
    /// The switch to another generation.
    Programs,
    /// It was taken out of service, and its return and the hook after that are still to come.
    Return,
    /// New settings for containerd, without new programs.
    Containerd,
    /// The same for the kubelet.
    Kubelet,
    /// The bundle's files.
    Files,
    /// It is to enter a cluster that has data already: a backup's, or the one that it was removed from.
    Rejoin,
    /// It is moving to another address.
    Address,
}

impl Unfinished {
    /// Whether, until it ends, a control plane's manifests may rightly differ from the cluster's configuration.
    pub fn rewrites_manifests(self) -> bool {
        match self {
            Self::Adoption
            | Self::ControlPlane
            | Self::Settings
            | Self::Programs
            | Self::Rejoin
            | Self::Address => true,
            Self::Return | Self::Containerd | Self::Kubelet | Self::Files => false,
        }
    }
}
