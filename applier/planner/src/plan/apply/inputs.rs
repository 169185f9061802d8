//! What a plan's digest covers besides its steps.

use kbundle_protocol::Part;
use serde_json::json;

use super::action::DrainHook;
use crate::{
    diff::NodeDiff,
    model::DesiredState,
    render::{kubeadm, labels_and_taints},
};

/// What decides the steps' effect and does not show in them, for the plan's digest. Passwords and secret values stay out.
pub fn inputs(desired: &DesiredState, diffs: &[NodeDiff]) -> String {
    let of_host = |diff: &NodeDiff| {
        let parts: Vec<_> = diff
            .parts
            .iter()
            .filter(|part| diff.drifted(part.kind).is_some())
            .collect();
        json!([
            without_password(desired, &parts),
            kubeadm::for_validation(desired, diff.node),
            labels_and_taints::initial_taints(desired, diff.node)
        ])
    };
    let inventory = desired.inventory;
    let hooks = [DrainHook::BeforeDrain, DrainHook::AfterReturn].map(|moment| {
        moment
            .hook(&inventory.upgrade)
            .map(|hook| format!("{:?} {}", hook.on, hook.script))
    });
    let hosts: Vec<_> = diffs.iter().map(of_host).collect();
    let values: Vec<_> = desired
        .addons
        .iter()
        .map(|due| due.values.public())
        .collect();
    json!([
        desired.lock.addons,
        desired.lock.files,
        desired.lock.hooks,
        desired.lock.packages,
        values,
        hosts,
        hooks,
        inventory.cluster.corefile,
        inventory.upgrade.keep,
        inventory.cluster.pod_sources,
        desired.signers,
        desired.loaded
    ])
    .to_string()
}

fn without_password(desired: &DesiredState, parts: &[&Part]) -> String {
    let text = json!(parts).to_string();
    let Some(password) = desired.registry_password else {
        return text;
    };
    // It stands in containerd's configuration, as TOML quotes it, and that file in JSON.
    let line = json!(format!(
        "password = {}",
        toml::Value::from(password.expose())
    ))
    .to_string();
    text.replace(&line[1..line.len() - 1], "")
}
