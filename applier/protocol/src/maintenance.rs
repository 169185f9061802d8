//! What a control plane's maintenance service is to do, and what it reports.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Secret, Stored};

/// The host's lock shows this while the service has it. A run waits for that.
pub const MAINTAINER: &str = "kbundle-maintenance.service";
/// kubeadm's default.
pub const CERTIFICATE_LIFE: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Maintenance {
    /// How long kubeadm's new certificates last, in seconds.
    pub certificate_life: u64,
    /// Of their keys, as kubeadm's `encryptionAlgorithm` names it.
    pub algorithm: String,
    /// The directory of kubeadm's patches.
    pub patches: Option<String>,
    pub backups: BackupPolicy,
    pub floating_ip: Option<IpAddr>,
}

impl Stored for Maintenance {
    const FORMAT: u32 = 1;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct BackupPolicy {
    /// `None` is the store.
    pub directory: Option<PathBuf>,
    /// In seconds.
    pub interval: u64,
    /// With 0, none are made.
    pub keep: usize,
    pub reserve: Reserve,
    /// The reserve holds on the file systems of these.
    pub watched: Vec<PathBuf>,
}

/// The free space below which the kubelet evicts pods: the larger of these.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Reserve {
    pub percent: f64,
    pub bytes: u64,
}

impl Reserve {
    pub fn of(self, total: u64) -> u64 {
        self.bytes.max((total as f64 * self.percent / 100.0) as u64)
    }
}

/// One of the service's jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Job {
    Renewal,
    Backup,
    Defragmentation,
}

/// kubeadm's input on a control plane. With its version and address given, it asks neither the API, the internet nor the default route.
pub fn kubeadm_input(
    node: &str,
    api: SocketAddr,
    version: &str,
    patches: Option<&str>,
    mut cluster: Value,
) -> Secret {
    let init = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": api.ip(), "bindPort": api.port()},
        // It is not used, and kubeadm would refuse to choose among several.
        "nodeRegistration": {"name": node, "criSocket": "unix:///run/containerd/containerd.sock"},
        "patches": patches.map(|directory| json!({"directory": directory})),
    });
    cluster["apiVersion"] = init["apiVersion"].clone();
    cluster["kind"] = "ClusterConfiguration".into();
    cluster["kubernetesVersion"] = version.into();
    format!("{init:#}\n---\n{cluster:#}\n").into()
}
