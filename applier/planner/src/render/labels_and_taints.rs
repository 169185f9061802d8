//! A node's labels and taints. kbundle notes which it set, and removes no others.

use std::collections::BTreeMap;

use kbundle_protocol::Versioned;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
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

fn control_plane_taint() -> Value {
    json!({"key": CONTROL_PLANE, "effect": "NoSchedule"})
}

fn identity(taint: &Value) -> String {
    let part = |key: &str| taint[key].as_str().unwrap_or_default();
    format!("{}:{}", part("key"), part("effect"))
}

fn listed_taints(node: &Node) -> Vec<Value> {
    let taint = |taint: &kbundle_manifests::inventory::Taint| match taint.value.as_str() {
        "" => json!({"key": taint.key, "effect": taint.effect}),
        value => json!({"key": taint.key, "value": value, "effect": taint.effect}),
    };
    node.host.taints.iter().map(taint).collect()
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
            node.host
                .labels
                .iter()
                .map(|(key, value)| (key.to_string(), value.to_string())),
        )
        .collect()
}

fn note<T: DeserializeOwned>(object: &KubeNode) -> Option<Versioned<T>> {
    serde_json::from_str(object.metadata.annotations.get(OWNED)?).ok()
}

/// Why this release can neither compare nor set a Node's marks, if a later one has noted them.
pub fn too_new(object: &KubeNode) -> Option<Problem> {
    let cause = "a newer kbundle set its labels and taints";
    (note::<Value>(object)?.format > Versioned::<Owned>::FORMAT)
        .then(|| Problem::new("format", cause, "use that one"))
}

/// The merge patch that gives a Node its marks, and the changes in words. `None` if it has them.
pub fn patch(
    desired: &DesiredState,
    node: &Node,
    object: &KubeNode,
) -> Option<(Value, Vec<String>)> {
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
    let mut owned = note::<Owned>(object)
        .filter(|kept| kept.format == Versioned::<Owned>::FORMAT)
        .map(|kept| kept.content)
        .unwrap_or_default();
    owned
        .taints
        .extend(schedules.map(|_| identity(&control_plane_taint())));

    let (mut label_patch, mut changes) = (serde_json::Map::new(), Vec::new());
    for key in owned
        .labels
        .iter()
        .filter(|&key| !labels.contains_key(key) && object.metadata.labels.contains_key(key))
    {
        label_patch.insert(key.clone(), Value::Null);
        changes.push(format!("remove label {key}"));
    }
    for (key, value) in labels
        .iter()
        .filter(|&(key, value)| object.metadata.labels.get(key) != Some(value))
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
    let (kept, dropped): (Vec<_>, Vec<_>) = object.spec.taints.iter().partition(stays);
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

    let note = object.metadata.annotations.get(OWNED);
    let nothing_to_note = note.is_none() && labels.is_empty() && taints.is_empty();
    let new_note = json!(Versioned::new(Owned {
        labels: labels.into_keys().collect(),
        taints: identities.clone()
    }))
    .to_string();
    let patch = json!({
        "metadata": {"resourceVersion": object.metadata.resource_version, "labels": label_patch, "annotations": {OWNED: new_note}},
        "spec": {"taints": ([kept, added].concat())},
    });

    (!changes.is_empty() || !(nothing_to_note || note == Some(&new_note)))
        .then_some((patch, changes))
}
