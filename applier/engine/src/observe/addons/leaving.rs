//! The add-ons that a cluster has and is not to keep, and what becomes of their objects.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbundle_bundles::Lock;
use kbundle_manifests::inventory::SiteAddon;
use kbundle_planner::{
    kube::ObjectKey,
    model::{DesiredState, LeavingAddon, Note, installs_a_network},
};
use serde_json::Value;

use super::{
    notes::Release,
    pruning::{self, Installer, Owner, Wanted},
};
use crate::{
    bundle_source::BundleSource,
    kube::{api::Api, resources::Finder},
};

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
    earlier: &[BundleSource<'_>],
    wanted: &Wanted,
    api: &Api<'_>,
    warn: impl Fn(String),
) -> Result<()> {
    let (finder, unmentioned) = (Finder::new(api), SiteAddon::default());
    // Helm takes no object that it finds in place, so what a chart is to have must go first.
    let taken = Wanted::from_iter(
        wanted
            .iter()
            .filter(|(_, by)| *by == Installer::Kubectl)
            .cloned(),
    );
    for (name, former) in leaving {
        let site = desired.inventory.addons.get(&name).unwrap_or(&unmentioned);
        let mut installed = BTreeSet::from_iter(former.all_objects().cloned());
        if let Some(namespace) = &former.release
            && let Some(release) = Release::latest(api, &name, namespace).await?
        {
            // One that came after the uninstallation is the site's.
            if former.is_uninstalled {
                continue;
            }
            installed.extend(release.objects(namespace, true)?);
        }
        let is_wanted = |key: &&ObjectKey| {
            desired.addons.iter().any(|due| due.objects.contains(key))
                || heir(desired, key).is_some()
        };
        let handed_over = installed.iter().filter(is_wanted).cloned().collect();
        let owner = Owner {
            name: &name,
            is_chart: former.release.is_some(),
            namespace: None,
            former: &former,
            installed: &installed,
            prune: &site.prune,
            handed_over: &handed_over,
        };
        // Manifests would take what Helm made for another's, so that goes first too.
        let is_to_come = |key: &ObjectKey| {
            desired
                .addons
                .iter()
                .any(|due| due.objects.contains(key) && !due.installed.contains(key))
        };
        let taken = Wanted::from_iter(
            taken
                .iter()
                .filter(|(key, _)| !(owner.is_chart && is_to_come(key)))
                .cloned(),
        );
        let mut pruning = pruning::dropped(&owner, &BTreeMap::new(), &taken, &finder).await?;
        let locks = earlier.iter().map(|it| &it.lock).chain([desired.lock]);
        let is_network = former.is_pod_network
            || locks
                .filter_map(Lock::pod_network)
                .any(|it| it.name == name);
        let networks = desired
            .cluster
            .into_iter()
            .flat_map(|it| &it.daemon_sets)
            .filter(|set| installs_a_network(set));
        let own = Vec::from_iter(
            networks.filter_map(|set| installed.iter().find(|key| is_named(set, key))),
        );
        let has_moved = !own.is_empty()
            && own
                .iter()
                .all(|&key| taken.contains(&(key.clone(), Installer::Kubectl)));
        if (is_network || !own.is_empty()) && !has_moved && !former.is_uninstalled {
            warn(format!(
                "add-on {name} is part of the pod network, so it stays; `hold = true` under [addon.{name}] ends this warning"
            ));
            continue;
        }
        let heirs = BTreeMap::from_iter(
            pruning
                .keep
                .iter()
                .filter_map(|key| Some((key.clone(), heir(desired, key)?))),
        );
        pruning.details.extend(heirs.iter().map(|(key, (heir, _))| {
            format!("hand {} {} to add-on {heir}", key.kind(), key.name())
        }));
        if !former.is_uninstalled || !pruning.delete.is_empty() || !heirs.is_empty() {
            desired.leaving.push(LeavingAddon {
                name,
                former,
                timeout: site.timeout,
                pruning,
                heirs,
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

/// The name and the namespace of the release that is to have this object.
fn heir(desired: &DesiredState, key: &ObjectKey) -> Option<(String, String)> {
    let has_no_namespace =
        ["CustomResourceDefinition", "Namespace", "PersistentVolume"].contains(&key.kind());
    let mut charts = desired
        .addons
        .iter()
        .filter(|due| due.addon.chart.is_some());
    let due = charts.find(|due| {
        due.objects
            .iter()
            .any(|it| it == key || (has_no_namespace && it.has_name_of(key)))
    })?;
    Some((due.addon.name.clone(), due.addon.namespace().to_owned()))
}
