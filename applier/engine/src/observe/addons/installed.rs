//! Whether the add-ons that were installed still run.

use std::collections::BTreeSet;

use anyhow::Result;
use futures_util::future::try_join_all;
use kbundle_bundles::Addon;
use kbundle_manifests::Check;
use kbundle_planner::{Problem, kube::ObjectKey, model::Note};
use serde_json::Value;

use super::notes::{self, Release};
use crate::kube::{api::Api, path};

/// What the last installation that succeeded has made.
pub fn objects(
    addon: &Addon,
    note: &Note,
    release: Option<&Release>,
) -> Result<BTreeSet<ObjectKey>> {
    release.map_or(Ok(note.objects.clone()), |release| {
        release.objects(addon.namespace(), false)
    })
}

/// Each workload among them, and its object if that exists.
pub async fn workloads<'a>(
    api: &Api<'_>,
    objects: &'a BTreeSet<ObjectKey>,
) -> Result<Vec<(&'a ObjectKey, Option<Value>)>> {
    let paths = objects
        .iter()
        .filter(|key| key.is_workload())
        .map(|key| (key, path::workload(key)));
    try_join_all(paths.map(async |(key, path)| Ok((key, api.find(&path).await?)))).await
}

pub async fn problems(api: &Api<'_>, addons: &[&Addon]) -> Result<Vec<Problem>> {
    if addons.is_empty() {
        return Ok(Vec::new());
    }
    let notes = notes::read(api).await?;
    let found = try_join_all(
        addons
            .iter()
            .map(|addon| problem(api, addon, notes.get(&addon.name))),
    )
    .await?;
    Ok(found.into_iter().flatten().collect())
}

async fn problem(api: &Api<'_>, addon: &Addon, note: Option<&Note>) -> Result<Option<Problem>> {
    let problem = |cause: &str, remedy: &str| {
        Ok(Some(Problem::new(
            Check::Addon,
            format!("add-on {} {cause}", addon.name),
            remedy,
        )))
    };
    let again = "run `kbundle apply`, which installs it again and shows why if that fails";
    let Some(note) = note.filter(|it| !it.is_uninstalled) else {
        return problem(
            "has not been installed",
            "run `kbundle apply` for all nodes",
        );
    };
    let release = match addon.chart {
        Some(_) => Release::latest(api, &addon.name, addon.namespace()).await?,
        None => None,
    };
    if note.fingerprint.is_none() || release.as_ref().is_some_and(|it| !it.is_deployed()) {
        return problem("has failed, or is being installed", again);
    } else if addon.chart.is_some() && release.is_none() {
        return problem("has lost its Helm release", again);
    }
    let objects = objects(addon, note, release.as_ref())?;
    for (key, workload) in workloads(api, &objects).await? {
        let Some(workload) = workload else {
            return problem(&format!("has lost its {key}"), again);
        };
        let count = |value: &Value| value.as_u64().unwrap_or(0);
        let (spec, status) = (&workload["spec"], &workload["status"]);
        let wanted = count(&spec["replicas"]) + count(&status["desiredNumberScheduled"]);
        if wanted > 0 && count(&status["readyReplicas"]) + count(&status["numberReady"]) == 0 {
            return problem(
                &format!("has no ready pod of its {key}"),
                &format!("see `kubectl -n {} describe pods`", key.namespace()),
            );
        }
    }
    Ok(None)
}
