//! Decides, for the plan, what becomes of the objects that an add-on no longer has.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kbundle_addons::{Document, ObjectName};
use kbundle_bundles::Lock;
use kbundle_manifests::{Check, inventory::DataKind};
use kbundle_planner::{
    Problem,
    addons::{definitions, managers},
    kube::{ObjectKey, objects::text},
    model::{Note, PendingAddon, Pruning},
    text::is_lower,
};
use serde_json::Value;

use crate::kube::resources::{Finder, Found};

/// Helm leaves an object with this annotation when its chart drops it.
pub const HELM_POLICY: &str = "helm.sh/resource-policy";
/// Beside it, where kbundle set it and not the chart.
pub const KEPT: &str = "kbundle/kept";

/// What applies an add-on's objects.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Installer {
    Helm,
    Kubectl,
}

impl Installer {
    pub fn of(is_chart: bool) -> Self {
        if is_chart { Self::Helm } else { Self::Kubectl }
    }
}

/// The objects of all add-ons once the run is over.
pub type Wanted = BTreeSet<(ObjectKey, Installer)>;

pub fn objects<'a>(
    due: &PendingAddon,
    documents: &'a [Document],
) -> BTreeMap<ObjectKey, &'a Value> {
    let all = documents.iter().flat_map(|document| &document.objects);
    all.map(|object| {
        (
            ObjectKey::new(&ObjectName::of(object), due.addon.namespace()),
            object,
        )
    })
    .collect()
}

fn takes_claims_along(object: &Value) -> bool {
    object["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete"
}

/// Whether deleting it would take data along that the inventory has not given up.
pub fn holds_data(prune: &BTreeSet<DataKind>, found: &Found) -> bool {
    let kind = match text(&found.object["kind"]) {
        _ if found.is_custom => DataKind::CustomResources,
        "Namespace" | "PersistentVolume" => return true,
        "PersistentVolumeClaim" => DataKind::Claims,
        _ if takes_claims_along(&found.object) => DataKind::Claims,
        "CustomResourceDefinition" => DataKind::Crds,
        _ => return false,
    };
    !prune.contains(&kind)
}

/// Someone may have deleted it, and made another of its name.
fn is_still_kbundles(object: &Value) -> bool {
    managers::of(object).next().is_none() || managers::of(object).any(managers::is_an_addon)
}

/// An add-on, as far as its past goes.
pub struct Owner<'a> {
    pub name: &'a str,
    pub is_chart: bool,
    /// That of the Helm release that it is to have.
    pub namespace: Option<&'a str>,
    pub former: &'a Note,
    pub installed: &'a BTreeSet<ObjectKey>,
    pub prune: &'a BTreeSet<DataKind>,
    /// Another add-on is to have these, so their data stays whatever `prune` says.
    pub handed_over: &'a BTreeSet<ObjectKey>,
}

/// What becomes of the objects that it has had, and that are not among its `own` now.
pub async fn dropped(
    owner: &Owner<'_>,
    own: &BTreeMap<ObjectKey, &Value>,
    wanted: &Wanted,
    finder: &Finder<'_>,
) -> Result<Pruning> {
    let (is_chart, mut pruning) = (owner.is_chart, Pruning::default());
    for key in owner.installed.iter().filter(|key| !own.contains_key(key)) {
        let Some(found) = finder.find(key).await? else {
            continue;
        };
        let (object, title) = (&found.object, found.title());
        let annotations = &object["metadata"]["annotations"];
        let is_same =
            |other: &ObjectKey| other == key || (!found.is_namespaced() && other.has_name_of(key));
        // The site may have a release of the add-on's name.
        let mut homes = owner
            .former
            .release
            .as_deref()
            .into_iter()
            .chain(owner.namespace);
        let is_helms = annotations["meta.helm.sh/release-name"] == owner.name
            && homes.any(|namespace| annotations["meta.helm.sh/release-namespace"] == namespace);
        // Another chart can have it only once it is gone.
        let is_taken = wanted
            .iter()
            .any(|(other, by)| is_same(other) && (!is_helms || *by == Installer::Kubectl));
        let is_created = match owner.former.created.contains(key) {
            _ if is_helms => true,
            true => is_still_kbundles(object),
            false => {
                owner.former.replaced_values(key).is_none() && managers::are_all_addons(object)
            }
        };
        let manager = managers::of_addon(owner.name);
        let is_shared = owner.former.replaced_values(key).is_some()
            && managers::of(object).any(|other| other != manager && managers::is_an_addon(other));
        let moves = !is_chart && !is_helms && !is_shared && is_taken;
        if own.keys().any(is_same) || moves {
            continue;
        }
        let prune = match owner.handed_over.contains(key) {
            true => &BTreeSet::new(),
            false => owner.prune,
        };
        let is_protected = annotations[HELM_POLICY] == "keep" && annotations[KEPT].is_null();
        let (set, line) = if is_chart && (!is_created || is_taken) {
            (
                &mut pruning.foreign,
                format!("keep {title}, which is no longer its own"),
            )
        } else if !is_created {
            (
                &mut pruning.give_up,
                format!("give up its fields of {title}, which others have made"),
            )
        } else if is_protected || holds_data(prune, &found) {
            (
                &mut pruning.keep,
                format!(
                    "keep {title}{}",
                    if own.is_empty() {
                        ""
                    } else {
                        ", which it no longer has"
                    }
                ),
            )
        } else if takes_claims_along(object) {
            (
                &mut pruning.delete,
                format!("delete {title}, and its claims"),
            )
        } else {
            (&mut pruning.delete, format!("delete {title}"))
        };
        set.insert(key.clone());
        pruning.details.push(line);
    }

    Ok(pruning)
}

/// What becomes of each object, and a blocker if Helm would downgrade a CRD.
/// With `goes_back`, the bundle is older than the one that runs.
pub async fn plan(
    due: &PendingAddon<'_>,
    documents: &[Document],
    wanted: &Wanted,
    goes_back: bool,
    lock: &Lock,
    finder: &Finder<'_>,
) -> Result<(Pruning, Option<Problem>)> {
    let own = objects(due, documents);
    let is_chart = due.addon.chart.is_some();
    let owner = Owner {
        name: &due.addon.name,
        is_chart,
        namespace: is_chart.then(|| due.addon.namespace()),
        former: &due.former,
        installed: &due.installed,
        prune: &due.prune,
        handed_over: &BTreeSet::new(),
    };
    let mut pruning = dropped(&owner, &own, wanted, finder).await?;
    let versions = due.addon.chart.as_ref().zip(due.former.version.as_ref());
    let goes_back = versions.map_or(goes_back && !is_chart, |(chart, former)| {
        is_lower(&chart.version, former)
    });
    let is_behind = due.is_behind(lock);
    let goes_forward =
        !is_behind && versions.is_some_and(|(chart, former)| is_lower(former, &chart.version));
    let mut templated = Vec::new();
    for (key, new) in &own {
        let is_rerun =
            !is_chart && ["Job", "Pod"].contains(&key.kind()) && due.installed.contains(key);
        pruning.reruns |= is_rerun;
        pruning.details.extend(
            is_rerun
                .then(|| format!("delete {key} and make it again, if it has changed or failed")),
        );
        let live = match key.kind() {
            "CustomResourceDefinition" => finder.find(key).await?,
            _ => None,
        };
        let Some(live) = live else {
            continue;
        };
        let is_older = definitions::is_older(new, &live.object)
            || (is_behind && definitions::has_more(&live.object, new));
        if is_chart && due.installed.contains(key) {
            let loses = (is_older && !goes_forward)
                || (goes_back && definitions::has_more(&live.object, new));
            templated.extend(loses.then(|| key.name()));
        } else if is_older || goes_back {
            pruning.details.push(format!(
                "leave {} as it is, since a CRD is never downgraded",
                live.title()
            ));
            pruning.newer_definitions.insert(key.name().to_owned());
        }
    }
    let problem = (!templated.is_empty()).then(|| {
        let name = &due.addon.name;
        let cause = format!("Helm would downgrade these CRDs of add-on {name}, and their objects would lose fields: {}", templated.join(", "));
        let remedy = format!("give it values that leave its CRDs out, which keeps them; or keep it as it is with `hold = true` under [addon.{name}]");
        Problem::new(Check::Addon, cause, remedy)
    });
    Ok((pruning, problem))
}
