//! What kbundle stores in a cluster that it created or adopted.

use kbundle_manifests::inventory::{KubeProxy, PodNetwork, Profile};
use kbundle_protocol::Stored;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What kbundle knows of a cluster that it created or adopted, beyond kubeadm's own configuration. It lives in a ConfigMap.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Record {
    pub vip: Option<std::net::IpAddr>,
    pub pod_network: PodNetwork,
    pub kube_proxy: KubeProxy,
    pub profile: Option<Profile>,
    /// For hosts that have no name server of their own.
    pub name_servers: Vec<std::net::IpAddr>,
    pub adopted: bool,
    /// The inventory's settings that are in force.
    pub applied: Overlay,
    /// The images that kube-proxy and CoreDNS were last brought to.
    pub addons: Vec<String>,
    /// Which defaults it was created with: see [`Record::REVISION`].
    #[serde(default)]
    pub revision: u32,
    /// Secrets are encrypted at rest with a key that kbundle made, as they also are under the CIS profile.
    #[serde(default)]
    pub encrypted: bool,
    /// `rotate secrets-key` has begun, and not ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rotating: bool,
    /// The allowed signers that a bundle was last checked against. Later bundles must be signed too.
    #[serde(default)]
    pub signers: Option<String>,
    /// How often they have changed.
    #[serde(default)]
    pub signers_serial: u32,
}

impl Stored for Record {
    const FORMAT: u32 = 1;
}

impl Record {
    /// From 1 on, the API refuses a NetworkPolicy that nothing enforces, and CoreDNS is spread without asking.
    pub const REVISION: u32 = 1;

    /// The signers as a control plane notes them.
    pub fn noted_signers(&self) -> Option<(u32, String)> {
        Some((self.signers_serial, self.signers.clone()?))
    }
}

/// The inventory's say in kubeadm's and kube-proxy's configuration.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Overlay {
    pub cluster: Value,
    pub kube_proxy: Value,
}
