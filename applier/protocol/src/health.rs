//! What a host says about its own health.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::PathBuf,
};

use kbundle_bundles::Digest;
use serde::{Deserialize, Serialize};

/// The control plane's containers that read their certificates only as they start.
pub const API_COMPONENTS: [&str; 3] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];

/// What no longer has the hash that it had when it was put there.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Damage {
    pub blobs: Vec<Digest>,
    pub files: Vec<PathBuf>,
    /// The services that were started from a damaged program.
    pub units: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Vitals {
    pub certificates: Vec<HostCertificate>,
    /// The CAs' keys that are not on the host.
    pub missing_keys: Vec<PathBuf>,
    /// Only root can read kubeadm's files, as the CIS profile has it.
    pub restricted: bool,

    /// The tag of the API server's image.
    pub api_version: Option<String>,
    /// Those of [`API_COMPONENTS`] that run.
    pub components: BTreeSet<String>,
    /// For each API server behind the host's VIP, whether the kernel sends connections to it.
    pub vip: Option<Result<BTreeMap<SocketAddr, bool>, String>>,
    /// A CoreDNS runs here that has none of the name servers that pods get now.
    pub dns_is_stale: bool,
    /// The jobs that its maintenance service cannot get done, and why.
    pub failed_jobs: Vec<(crate::Job, String)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostCertificate {
    pub name: String,
    pub purpose: CertificateUse,
    pub path: PathBuf,
    /// The first certificate in the file, and never a key. An error says why there is none.
    pub der: Result<Vec<u8>, String>,
    /// How long it was made to last, where its dates do not show that: kubeadm gives each its CA's start.
    pub life: Option<std::time::Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CertificateUse {
    Authority,
    /// kubeadm made it, and can renew it.
    ControlPlane,
    KubeletClient,
    KubeletServing,
}

/// What a renewal of certificates has yet to do on a host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pending {
    /// The control plane's renewal is due, and then the kubelet's.
    ControlPlane,
    Kubelet,
    /// Nothing here. Other hosts may not be done.
    Others,
}
