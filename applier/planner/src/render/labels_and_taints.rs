//! A node's labels and taints. kbundle notes which it set, and removes no others.

use std::collections::BTreeMap;

use kbundle_manifests::Check;
use kbundle_protocol::{Stored, Unreadable};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    kube::objects::{CONTROL_PLANE, KubeNode},
    model::{DesiredState, Node},
    problem::Problem,
};

const OWNED: &str = "kbundle/owned";
const WORKER: &str = "node-role.kubernetes.io/worker";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Owned {
    labels: Vec<String>,
    taints: Vec<String>,
}

impl Stored for Owned {
    const FORMAT: u32 = 1;
}

fn control_plane_taint() -> Value {
    json!({"key": CONTROL_PLANE, "effect": "NoSchedule"})
}

fn identity(taint: &Value) -> String {
    let part = |key: &str| taint[key].as_str().unwrap_or_default();
    format!("{}:{}", part("key"), part("effect"))
}

pub fn listed_taints(node: &Node) -> Vec<Value> {
    let taint = |taint: &kbundle_manifests::inventory::Taint| match taint.value.as_str() {
        "" => json!({"key": taint.key, "effect": taint.effect}),
        value => json!({"key": taint.key, "value": value, "effect": taint.effect}),
    };
    node.config().taints.iter().map(taint).collect()
}

/// Set as the node registers, so that no pod slips onto it first.
pub fn initial_taints(desired: &DesiredState, node: &Node) -> Vec<Value> {
    let has_workers = desired
        .inventory
        .hosts
        .iter()
        .any(|host| host.role == kbundle_manifests::inventory::Role::Worker);
    let schedules = desired
        .inventory
        .cluster
        .schedule_on_control_planes
        .unwrap_or(!has_workers && desired.settings.is_created());
    with_control_plane_taint(listed_taints(node), node.is_control_plane() && !schedules)
}

fn with_control_plane_taint(mut taints: Vec<Value>, wanted: bool) -> Vec<Value> {
    if wanted
        && !taints
            .iter()
            .any(|taint| identity(taint) == identity(&control_plane_taint()))
    {
        taints.push(control_plane_taint());
    }
    taints
}

pub fn labels(node: &Node) -> BTreeMap<String, String> {
    let role = (!node.is_control_plane()).then(|| (WORKER.to_owned(), String::new()));
    role.into_iter()
        .chain(
            node.config()
                .labels
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string())),
        )
        .collect()
}

fn note(object: &KubeNode) -> Option<Result<Owned, Unreadable>> {
    Some(Owned::parse(object.annotations.get(OWNED)?.as_bytes()))
}

/// Why this release can neither compare nor set a Node's labels and taints, if a later one has noted them.
pub fn too_new(object: &KubeNode) -> Option<Problem> {
    let cause = "a newer kbundle set its labels and taints";
    matches!(note(object)?, Err(Unreadable::Newer(_)))
        .then(|| Problem::new(Check::Format, cause, "use that one"))
}

/// What gives a Node its labels and taints.
pub struct Update {
    /// A merge patch.
    pub patch: Value,
    /// The same in words.
    pub changes: Vec<String>,
    /// It adds a NoExecute taint, which evicts the node's pods.
    pub evicts: bool,
}

/// Compares a Node's labels and taints with the inventory's. `None` if it has them.
pub fn update(desired: &DesiredState, node: &Node, object: &KubeNode) -> Option<Update> {
    // Unless the inventory speaks, the control planes' own taint is left as people have set it.
    let schedules = desired
        .inventory
        .cluster
        .schedule_on_control_planes
        .filter(|_| node.is_control_plane());
    let (labels, taints) = (
        labels(node),
        with_control_plane_taint(listed_taints(node), schedules == Some(false)),
    );
    // Without a note that it can read, kbundle removes nothing.
    let mut owned = note(object).and_then(Result::ok).unwrap_or_default();
    owned
        .taints
        .extend(schedules.map(|_| identity(&control_plane_taint())));

    let (mut label_patch, mut changes) = (serde_json::Map::new(), Vec::new());
    for key in owned
        .labels
        .iter()
        .filter(|&key| !labels.contains_key(key) && object.labels.contains_key(key))
    {
        label_patch.insert(key.clone(), Value::Null);
        changes.push(format!("remove label {key}"));
    }
    for (key, value) in labels
        .iter()
        .filter(|&(key, value)| object.labels.get(key) != Some(value))
    {
        label_patch.insert(key.clone(), json!(value));
        changes.push(format!("label {key}={value}"));
    }

    let same = |one: &Value, other: &Value| {
        identity(one) == identity(other) && one["value"] == other["value"]
    };
    let identities: Vec<_> = taints.iter().map(identity).collect();
    let stays = |taint: &&Value| {
        let is_ours =
            identities.contains(&identity(taint)) || owned.taints.contains(&identity(taint));
        !is_ours || taints.iter().any(|wanted| same(wanted, taint))
    };
    let (kept, dropped): (Vec<_>, Vec<_>) = object.taints.iter().partition(stays);
    let added: Vec<_> = taints
        .iter()
        .filter(|wanted| !kept.iter().any(|taint| same(wanted, taint)))
        .collect();
    changes.extend(
        dropped
            .iter()
            .map(|taint| format!("remove taint {}", identity(taint))),
    );
    changes.extend(
        added
            .iter()
            .map(|taint| format!("taint {}", identity(taint))),
    );

    let evicts = added.iter().any(|taint| taint["effect"] == "NoExecute");
    let note = object.annotations.get(OWNED);
    let nothing_to_note = note.is_none() && labels.is_empty() && taints.is_empty();
    let new_note = json!(
        Owned {
            labels: labels.into_keys().collect(),
            taints: identities.clone()
        }
        .versioned()
    )
    .to_string();
    let patch = json!({
        "metadata": {"resourceVersion": object.resource_version, "labels": label_patch, "annotations": {OWNED: new_note}},
        "spec": {"taints": ([kept, added].concat())},
    });

    (!changes.is_empty() || !(nothing_to_note || note == Some(&new_note))).then_some(Update {
        patch,
        changes,
        evicts,
    })
}
