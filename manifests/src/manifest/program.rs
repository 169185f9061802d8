//! The programs in a bundle, and which versions go together.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use semver::Version;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Program {
    CniPlugins,
    Containerd,
    Crictl,
    Helm,
    Kubeadm,
    Kubectl,
    Kubelet,
    Runc,
}

impl Program {
    pub const ALL: [Self; 8] = [
        Self::CniPlugins,
        Self::Containerd,
        Self::Crictl,
        Self::Helm,
        Self::Kubeadm,
        Self::Kubectl,
        Self::Kubelet,
        Self::Runc,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::CniPlugins => "cni-plugins",
            Self::Containerd => "containerd",
            Self::Crictl => "crictl",
            Self::Helm => "helm",
            Self::Kubeadm => "kubeadm",
            Self::Kubectl => "kubectl",
            Self::Kubelet => "kubelet",
            Self::Runc => "runc",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|program| program.name() == name)
    }

    pub fn is_kubernetes(self) -> bool {
        matches!(self, Self::Kubeadm | Self::Kubectl | Self::Kubelet)
    }

    pub fn default_version(self, kubernetes: &Version) -> Version {
        match self {
            Self::CniPlugins => Version::new(1, 9, 1),
            Self::Containerd => Version::new(2, 3, 4),
            Self::Crictl => Version::new(1, kubernetes.minor, 0),
            Self::Helm => Version::new(4, 2, 0),
            Self::Kubeadm | Self::Kubectl | Self::Kubelet => kubernetes.clone(),
            Self::Runc => Version::new(1, 4, 3),
        }
    }

    /// The oldest version that works with this minor release of Kubernetes.
    pub fn minimum(self, kubernetes_minor: u64) -> Version {
        match self {
            Self::CniPlugins => Version::new(1, 0, 0),
            Self::Containerd if kubernetes_minor >= 36 => Version::new(2, 2, 0),
            Self::Containerd => Version::new(1, 7, 0),
            Self::Crictl => Version::new(1, 24, 0),
            Self::Helm => Version::new(3, 16, 0),
            Self::Kubeadm | Self::Kubectl | Self::Kubelet => Version::new(1, 31, 0),
            Self::Runc => Version::new(1, 1, 0),
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum KubernetesVersion {
    Exact(Version),
    /// The newest patch of 1.MINOR when the lock is made.
    Minor(u64),
}

impl KubernetesVersion {
    pub fn minor(&self) -> u64 {
        match self {
            Self::Exact(version) => version.minor,
            Self::Minor(minor) => *minor,
        }
    }

    pub fn allows(&self, version: &Version) -> bool {
        match self {
            Self::Exact(exact) => exact == version,
            Self::Minor(minor) => (version.major, version.minor) == (1, *minor),
        }
    }
}

impl FromStr for KubernetesVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let minor = without_v(text)
            .strip_prefix("1.")
            .and_then(|it| it.parse().ok());
        let wanted = match (minor, parse_version(text)) {
            (Some(minor), _) => Self::Minor(minor),
            (_, Ok(version)) if version.major == 1 => Self::Exact(version),
            _ => return Err("expected a Kubernetes version such as \"1.34\" or \"1.34.3\"".into()),
        };
        let oldest = Program::Kubeadm.minimum(wanted.minor()).minor;
        if wanted.minor() < oldest {
            return Err(format!("kbundle supports Kubernetes 1.{oldest} and later"));
        }
        Ok(wanted)
    }
}

pub(super) fn parse_version(text: &str) -> Result<Version, String> {
    (without_v(text).parse()).map_err(|_| "expected a full version such as \"1.2.3\"".to_owned())
}

fn without_v(text: &str) -> &str {
    text.strip_prefix('v').unwrap_or(text)
}
