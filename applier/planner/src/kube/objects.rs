//! The few fields of Kubernetes objects that kbundle reads.

use std::{collections::BTreeMap, net::IpAddr};

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use kbundle_protocol::Secret;
use semver::Version;
use serde::Deserialize;
use serde_json::Value;

pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

/// On a Node that kbundle cordoned, so that a later run tells that from the user's cordon.
pub const CORDONED: &str = "kbundle/cordoned";

#[derive(Debug, Deserialize)]
pub struct List<T> {
    pub items: Vec<T>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub resource_version: String,
    /// RFC 3339 in UTC, so text order is time order.
    pub creation_timestamp: String,
    pub deletion_timestamp: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Debug, Deserialize)]
pub struct ConfigMap {
    #[serde(default)]
    pub data: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct KubeNode {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<IpNet>,
    /// Whole, because the list can only be written back whole.
    pub taints: Vec<Value>,
    pub unschedulable: bool,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    pub conditions: Vec<Condition>,
    pub node_info: NodeInfo,
    pub allocatable: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub kubelet_version: String,
    #[serde(rename = "machineID")]
    pub machine_id: String,
    pub container_runtime_version: String,
}

#[derive(Debug, Clone, Deserialize)]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub message: String,
}

fn ready(conditions: &[Condition]) -> Option<&Condition> {
    conditions
        .iter()
        .find(|condition| condition.kind == "Ready")
}

impl KubeNode {
    /// Whether it is cordoned, and by kbundle.
    pub fn is_held(&self) -> bool {
        self.spec.unschedulable && self.metadata.annotations.contains_key(CORDONED)
    }

    pub fn ips(&self) -> Vec<IpAddr> {
        let internal = self
            .status
            .addresses
            .iter()
            .filter(|address| address.kind == "InternalIP");
        internal
            .filter_map(|address| address.address.parse().ok())
            .collect()
    }

    pub fn is_control_plane(&self) -> bool {
        self.metadata.labels.contains_key(CONTROL_PLANE)
    }

    pub fn is_ready(&self) -> bool {
        ready(&self.status.conditions).is_some_and(|ready| ready.status == "True")
    }

    pub fn kubelet_version(&self) -> Option<Version> {
        version(&self.status.node_info.kubelet_version)
    }

    pub fn max_pods(&self) -> Option<u64> {
        quantity(self.status.allocatable.get("pods")?)
    }

    /// Why it is ready or not, in the kubelet's words.
    pub fn readiness(&self) -> &str {
        ready(&self.status.conditions)
            .map_or("the kubelet has not reported", |ready| &ready.message)
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub status: PodStatus,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub conditions: Vec<Condition>,
    pub container_statuses: Vec<Value>,
}

impl Pod {
    pub fn is_ready(&self) -> bool {
        self.metadata.deletion_timestamp.is_none()
            && ready(&self.status.conditions).is_some_and(|ready| ready.status == "True")
    }

    /// Whether it has a node, is not ready, and is not on its way out.
    pub fn is_starting(&self) -> bool {
        let scheduled = self
            .status
            .conditions
            .iter()
            .any(|it| it.kind == "PodScheduled" && it.status == "True");
        scheduled && !self.is_ready() && self.metadata.deletion_timestamp.is_none()
    }

    pub fn trouble(&self) -> String {
        let waiting = self
            .status
            .container_statuses
            .iter()
            .find_map(|status| status["state"]["waiting"].as_object());
        let words = waiting
            .into_iter()
            .flat_map(|waiting| ["reason", "message"].map(|key| waiting.get(key)));
        let unmet = self
            .status
            .conditions
            .iter()
            .find(|condition| condition.status != "True" && !condition.message.is_empty());
        let words: Vec<_> = words.filter_map(|word| word?.as_str()).collect();
        let why = if words.is_empty() {
            unmet.map_or("starting", |unmet| &unmet.message).to_owned()
        } else {
            words.join(": ")
        };
        format!("{}: {why}", self.metadata.name)
    }
}

/// Reads `v1.34.3`, or an image's tag.
pub fn version(text: &str) -> Option<Version> {
    let tag = text.split('@').next()?.rsplit(':').next()?;
    tag.trim_start_matches('v').parse().ok()
}

/// Reads `110`, `100m`, `500M` or `1.5Gi`.
pub fn amount(text: &str) -> Option<f64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[digits.len()..];
    let power = match unit.trim_end_matches('i') {
        "m" => -1,
        prefix => ["", "k", "m", "g", "t", "p", "e"]
            .iter()
            .position(|it| prefix.eq_ignore_ascii_case(it))? as i32,
    };
    let base: f64 = if unit.ends_with('i') { 1024.0 } else { 1000.0 };
    Some(digits.parse::<f64>().ok()? * base.powi(power))
}

/// The same, as a whole number.
pub fn quantity(text: &str) -> Option<u64> {
    amount(text).map(|it| it as u64)
}

/// The items of a list, and none for anything else.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Empty for anything but text.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// `NAMESPACE/NAME`.
pub fn full_name(object: &Value) -> String {
    let metadata = &object["metadata"];
    format!(
        "{}/{}",
        text(&metadata["namespace"]),
        text(&metadata["name"])
    )
}

/// The reference to what would make a pod again.
pub fn controller(pod: &Value) -> Option<&Value> {
    items(&pod["metadata"]["ownerReferences"])
        .iter()
        .find(|owner| owner["controller"] == true)
}

pub fn is_ready(pod: &Value) -> bool {
    Pod::deserialize(pod).is_ok_and(|pod| pod.is_ready())
}

/// Why a pod is not ready, after its name.
pub fn trouble(pod: &Value) -> String {
    Pod::deserialize(pod).unwrap_or_default().trouble()
}

pub fn has_ended(pod: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"]))
}

/// The images of a pod's spec.
pub fn images(spec: &Value) -> impl Iterator<Item = &str> {
    containers(spec).filter_map(|container| container["image"].as_str())
}

pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    ["initContainers", "containers"]
        .into_iter()
        .flat_map(|key| items(&spec[key]))
}

pub fn has_rolled_out(deployment: &Value) -> bool {
    let status = &deployment["status"];
    status["observedGeneration"] == deployment["metadata"]["generation"]
        && status["updatedReplicas"] == status["replicas"]
}

pub fn has_ready_replica(deployment: &Value) -> bool {
    deployment["status"]["readyReplicas"].as_u64() > Some(0) || deployment["spec"]["replicas"] == 0
}

/// A bootstrap token's Secret.
#[derive(Debug, Deserialize)]
pub struct Token {
    pub metadata: Metadata,
    #[serde(default)]
    data: BTreeMap<String, Secret>,
}

/// By these descriptions a later run knows what a killed one left.
pub const JOIN_TOKEN: &str = "kbundle: joins nodes";
pub const UPLOAD_MARK: &str = "kbundle: marks uploaded certificates";

impl Token {
    pub fn description(&self) -> String {
        let bytes = self
            .data
            .get("description")
            .and_then(|text| BASE64_STANDARD.decode(text.expose()).ok());
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }

    pub fn is_ours(&self) -> bool {
        [JOIN_TOKEN, UPLOAD_MARK].contains(&&*self.description())
    }
}
