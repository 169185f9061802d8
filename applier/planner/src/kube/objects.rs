//! What kbundle reads from Kubernetes objects. It writes only patches, since a typed object drops the fields that it does not know.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use k8s_openapi::{
    api::core::v1::{Node, NodeCondition, PodStatus, Secret},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
};
use kbundle_protocol::{ADDRESSES, Peer, Peers};
use semver::Version;
use serde::Deserialize;
use serde_json::{Value, json};

pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

/// On a Node that kbundle cordoned, so that a later run tells that from the user's cordon.
pub const CORDONED: &str = "kbundle/cordoned";

#[derive(Debug, Deserialize)]
pub struct List<T> {
    pub items: Vec<T>,
}

/// A Node, with its optional fields filled in.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(from = "Node")]
pub struct KubeNode {
    pub name: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub pod_cidrs: Vec<IpNet>,
    /// Whole, because the list can only be written back whole.
    pub taints: Vec<Value>,
    pub unschedulable: bool,
    pub internal_ips: Vec<IpAddr>,
    pub conditions: Vec<NodeCondition>,
    pub allocatable: BTreeMap<String, String>,
    /// These two are versions, as the Node gives them.
    pub kubelet: String,
    pub runtime: String,
    pub machine_id: String,
}

impl From<Node> for KubeNode {
    fn from(
        Node {
            metadata,
            spec,
            status,
        }: Node,
    ) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let info = status.node_info.unwrap_or_default();
        let internal = status
            .addresses
            .iter()
            .flatten()
            .filter(|it| it.type_ == "InternalIP");
        Self {
            name: metadata.name.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            pod_cidrs: spec
                .pod_cidrs
                .iter()
                .flatten()
                .filter_map(|it| it.parse().ok())
                .collect(),
            taints: spec
                .taints
                .iter()
                .flatten()
                .map(|taint| json!(taint))
                .collect(),
            unschedulable: spec.unschedulable == Some(true),
            internal_ips: internal.filter_map(|it| it.address.parse().ok()).collect(),
            conditions: status.conditions.unwrap_or_default(),
            allocatable: status
                .allocatable
                .into_iter()
                .flatten()
                .map(|(name, amount)| (name, amount.0))
                .collect(),
            kubelet: info.kubelet_version,
            runtime: info.container_runtime_version,
            machine_id: info.machine_id,
        }
    }
}

impl KubeNode {
    pub fn peer(&self) -> Peer {
        let noted = self.annotations.get(ADDRESSES).map(String::as_str);
        let (ranges, ips) = (self.pod_cidrs.clone(), self.internal_ips.clone());
        Peer::new(self.name.clone(), ranges, ips, noted)
    }

    /// Whether it is cordoned, and by kbundle.
    pub fn is_held(&self) -> bool {
        self.unschedulable && self.annotations.contains_key(CORDONED)
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key(CONTROL_PLANE)
    }

    fn ready(&self) -> Option<&NodeCondition> {
        self.conditions.iter().find(|it| it.type_ == "Ready")
    }

    pub fn is_ready(&self) -> bool {
        self.ready().is_some_and(|ready| ready.status == "True")
    }

    pub fn kubelet_version(&self) -> Option<Version> {
        version(&self.kubelet)
    }

    pub fn max_pods(&self) -> Option<u64> {
        quantity(self.allocatable.get("pods")?)
    }

    /// Why it is ready or not, in the kubelet's words.
    pub fn readiness(&self) -> &str {
        self.ready().map_or("the kubelet has not reported", |it| {
            it.message.as_deref().unwrap_or_default()
        })
    }
}

pub fn peers(nodes: &[KubeNode]) -> Peers {
    Peers::new(nodes.iter().map(KubeNode::peer).collect())
}

/// A Pod without its spec.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct PodState {
    metadata: ObjectMeta,
    status: PodStatus,
}

impl PodState {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> Option<&str> {
        self.metadata.uid.as_deref()
    }

    pub fn is_ending(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether it meets this condition, and is not on its way out.
    fn is(&self, condition: &str) -> bool {
        let mut conditions = self.status.conditions.iter().flatten();
        self.metadata.deletion_timestamp.is_none()
            && conditions.any(|it| it.type_ == condition && it.status == "True")
    }

    pub fn is_ready(&self) -> bool {
        self.is("Ready")
    }

    pub fn is_starting(&self) -> bool {
        self.is("PodScheduled") && !self.is_ready()
    }

    /// Why it is not ready, after its name.
    pub fn trouble(&self) -> String {
        let mut containers = self.status.container_statuses.iter().flatten();
        let waiting = containers.find_map(|it| it.state.as_ref()?.waiting.as_ref());
        let words = Vec::from_iter(
            waiting
                .iter()
                .flat_map(|it| [&it.reason, &it.message])
                .flatten()
                .cloned(),
        );
        let mut unmet = self
            .status
            .conditions
            .iter()
            .flatten()
            .filter(|it| it.status != "True");
        let why = match words.is_empty() {
            true => unmet
                .find_map(|it| it.message.clone())
                .unwrap_or("starting".to_owned()),
            false => words.join(": "),
        };
        format!("{}: {why}", self.name())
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
    PodState::deserialize(pod).is_ok_and(|pod| pod.is_ready())
}

/// Why a pod is not ready, after its name.
pub fn trouble(pod: &Value) -> String {
    PodState::deserialize(pod).unwrap_or_default().trouble()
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

/// A bootstrap token, without its secret.
#[derive(Debug, Deserialize)]
#[serde(from = "Secret")]
pub struct Token {
    pub name: String,
    pub created: Option<Time>,
    pub description: String,
}

impl From<Secret> for Token {
    fn from(secret: Secret) -> Self {
        let description = secret
            .data
            .unwrap_or_default()
            .remove("description")
            .unwrap_or_default();
        Self {
            name: secret.metadata.name.unwrap_or_default(),
            created: secret.metadata.creation_timestamp,
            description: String::from_utf8_lossy(&description.0).into_owned(),
        }
    }
}

/// By these descriptions a later run knows what a killed one left.
pub const JOIN_TOKEN: &str = "kbundle: joins nodes";
pub const UPLOAD_MARK: &str = "kbundle: marks uploaded certificates";

impl Token {
    pub fn is_ours(&self) -> bool {
        [JOIN_TOKEN, UPLOAD_MARK].contains(&&*self.description)
    }
}
