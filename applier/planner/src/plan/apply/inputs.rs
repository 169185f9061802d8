//! What a plan's digest covers besides its steps.

use serde_json::json;

use crate::{diff::Surveyed, model::Site, render::{kubeadm, labels_and_taints}};
use super::action::Moment;

/// What decides the steps' effect and does not show in them, for the plan's digest. Passwords and secret values stay out.
pub fn inputs(site: &Site, hosts: &[Surveyed]) -> String {
    let of_host = |host: &Surveyed| {
        let parts: Vec<_> = host
            .parts
            .iter()
            .filter(|part| host.drifted(&part.name).is_some())
            .collect();
        json!([
            parts,
            kubeadm::for_validation(site, host.node),
            labels_and_taints::initial_taints(site, host.node)
        ])
    };
    let inventory = site.inventory;
    let hooks = [Moment::BeforeDrain, Moment::AfterReturn].map(|moment| {
        moment
            .hook(&inventory.upgrade)
            .map(|hook| format!("{:?} {}", hook.on, hook.script))
    });
    let hosts: Vec<_> = hosts.iter().map(of_host).collect();
    let values: Vec<_> = site.addons.iter().map(|due| due.values.public()).collect();
    let inputs = json!([
        site.lock.addons,
        site.lock.files,
        site.lock.hooks,
        site.lock.packages,
        values,
        hosts,
        hooks,
        inventory.cluster.corefile,
        inventory.upgrade.keep,
        inventory.cluster.pod_sources,
        site.signers
    ])
    .to_string();
    match site
        .registry_password
        .map(|password| password.expose())
        .filter(|password| !password.is_empty())
    {
        Some(password) => {
            // It stands in a file, as TOML quotes it, and that file in JSON.
            let quoted = json!(toml::Value::from(password).to_string()).to_string();
            inputs
                .replace(&quoted[1..quoted.len() - 1], "")
                .replace(password, "")
        }
        None => inputs,
    }
}
