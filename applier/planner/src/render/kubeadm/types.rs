//! The fields of kubeadm's `v1beta4` configuration that kbundle sets.

use std::net::IpAddr;

use kbundle_protocol::Secret;
use serde::Serialize;
use serde_json::Value;

pub const API_VERSION: &str = "kubeadm.k8s.io/v1beta4";

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub struct InitConfiguration {
    pub api_version: &'static str,
    pub bootstrap_tokens: Vec<BootstrapToken>,
    #[serde(rename = "localAPIEndpoint")]
    pub local_api_endpoint: ApiEndpoint,
    pub node_registration: NodeRegistration,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate_key: Option<Secret>,
}

#[derive(Serialize)]
pub struct BootstrapToken {
    pub description: &'static str,
    pub ttl: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ApiEndpoint {
    pub advertise_address: IpAddr,
    pub bind_port: u16,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRegistration {
    pub name: String,
    pub cri_socket: String,
    pub taints: Vec<Value>,
    pub ignore_preflight_errors: Vec<String>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub struct JoinConfiguration {
    pub api_version: &'static str,
    pub discovery: Discovery,
    pub node_registration: NodeRegistration,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<JoinControlPlane>,
    pub timeouts: Timeouts,
}

#[derive(Serialize)]
pub struct Timeouts {
    pub discovery: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Discovery {
    pub file: FileDiscovery,
    pub tls_bootstrap_token: Secret,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FileDiscovery {
    pub kube_config_path: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JoinControlPlane {
    #[serde(rename = "localAPIEndpoint")]
    pub local_api_endpoint: ApiEndpoint,
    pub certificate_key: Secret,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "camelCase")]
pub struct ClusterConfiguration {
    pub api_version: &'static str,
    pub cluster_name: String,
    pub kubernetes_version: String,
    pub control_plane_endpoint: String,
    pub encryption_algorithm: &'static str,
    pub networking: Networking,
    pub etcd: Etcd,
    pub proxy: Addon,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Networking {
    pub pod_subnet: String,
    pub service_subnet: String,
    pub dns_domain: String,
}

#[derive(Serialize)]
pub struct Etcd {
    pub local: LocalEtcd,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LocalEtcd {
    pub data_dir: std::path::PathBuf,
    pub image_tag: String,
}

#[derive(Serialize)]
pub struct Addon {
    pub disabled: bool,
}
