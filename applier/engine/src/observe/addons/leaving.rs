//! The add-ons that a cluster has and is not to keep, and what becomes of their objects.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbundle_manifests::inventory::SiteAddon;
use kbundle_planner::{
    kube::ObjectKey,
    model::{DesiredState, LeavingAddon, Note, installs_a_network},
};
use serde_json::Value;

use super::{
    notes::Release,
    pruning::{self, Owner, Wanted},
};
use crate::kube::{api::Api, resources::Finder};

/// Takes out the notes of those that the bundle has dropped or the site has disabled. In a run for some hosts, all stay.
pub fn take_from(
    notes: &mut BTreeMap<String, Note>,
    desired: &DesiredState,
) -> BTreeMap<String, Note> {
    let stays = |name: &str| {
        desired.holds_addon(name) || desired.enabled_addons().any(|it| it.name == name)
    };
    let is_whole =
        desired.nodes_left_out().is_empty() && desired.selected().any(|it| it.is_control_plane());
    notes
        .extract_if(.., |name, _| is_whole && !stays(name))
        .collect()
}

pub async fn plan(
    leaving: BTreeMap<String, Note>,
    desired: &mut DesiredState<'_>,
    wanted: &Wanted,
    api: &Api<'_>,
    warn: impl Fn(String),
) -> Result<()> {
    let (finder, unmentioned) = (Finder::new(api), SiteAddon::default());
    for (name, former) in leaving {
        let site = desired.inventory.addons.get(&name).unwrap_or(&unmentioned);
        let mut installed = BTreeSet::from_iter(former.all_objects().cloned());
        if let Some(namespace) = &former.release
            && let Some(release) = Release::latest(api, &name, namespace).await?
        {
            installed.extend(release.objects(namespace, true)?);
        }
        let owner = Owner {
            name: &name,
            is_chart: former.release.is_some(),
            namespace: None,
            former: &former,
            installed: &installed,
            prune: &site.prune,
        };
        let pruning = pruning::dropped(&owner, &BTreeMap::new(), wanted, &finder).await?;
        let mut daemon_sets = desired.cluster.into_iter().flat_map(|it| &it.daemon_sets);
        if daemon_sets.any(|set| {
            installs_a_network(set) && pruning.delete.iter().any(|key| is_named(set, key))
        }) {
            warn(format!(
                "add-on {name} is part of the pod network, so it stays; `hold = true` under [addon.{name}] ends this warning"
            ));
        } else if !former.is_uninstalled || !pruning.delete.is_empty() {
            desired.leaving.push(LeavingAddon {
                name,
                former,
                timeout: site.timeout,
                pruning,
            });
        }
    }
    // Custom resources go while another add-on's operator can still let them go.
    desired
        .leaving
        .sort_by_key(|it| it.pruning.delete.iter().any(ObjectKey::is_workload));
    Ok(())
}

fn is_named(daemon_set: &Value, key: &ObjectKey) -> bool {
    let metadata = &daemon_set["metadata"];
    key.kind() == "DaemonSet"
        && metadata["namespace"] == key.namespace()
        && metadata["name"] == key.name()
}
