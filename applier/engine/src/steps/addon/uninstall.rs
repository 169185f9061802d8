//! Takes an add-on out through the API, as the plan has said. A chart's hooks do not run: no plan could say what they delete.

use anyhow::{Context, Result};
use kbundle_planner::{
    addons::managers,
    kube::objects::items,
    model::{LeavingAddon, Note},
};
use serde_json::{Value, json};

use super::borrowed;
use crate::{
    kube::{
        resources::{Finder, Found},
        watch,
    },
    observe::addons::notes::{self, Release},
    steps::{context::ApplyContext, dns},
};

pub async fn uninstall(run: &ApplyContext<'_>, leaving: &LeavingAddon) -> Result<()> {
    take_out(run, leaving)
        .await
        .with_context(|| format!("add-on {}", leaving.name))
}

async fn take_out(run: &ApplyContext<'_>, leaving: &LeavingAddon) -> Result<()> {
    let (
        api,
        LeavingAddon {
            name,
            former,
            pruning,
            ..
        },
    ) = (run.api, leaving);
    // If this is cut off, a bundle that has the add-on installs it again, and any other finishes the work.
    let mut note = Note {
        fingerprint: None,
        ..former.clone()
    };
    note.created.extend(pruning.keep.iter().cloned());
    notes::write(api, name, &note).await?;

    let (finder, corefile) = (Finder::new(api), dns::read_corefile(run).await?);
    for key in &pruning.give_up {
        if let Some(found) = finder.find(key).await? {
            let given = borrowed::give_up(
                api,
                &managers::of_addon(name),
                &found,
                former.replaced_values(key),
            )
            .await;
            given.with_context(|| format!("giving up {}", found.title()))?;
        }
    }
    dns::take_up_corefile(run, corefile).await?;
    let mut doomed = Vec::new();
    for key in &pruning.delete {
        doomed.extend(finder.find(key).await?);
    }
    doomed.sort_by_key(Stage::of);
    for stage in doomed.chunk_by(|one, other| Stage::of(one) == Stage::of(other)) {
        delete(run, leaving, stage).await?;
    }

    for (key, (release, namespace)) in &leaving.heirs {
        if let Some(found) = finder.find(key).await? {
            let annotations = json!({"meta.helm.sh/release-name": release, "meta.helm.sh/release-namespace": namespace});
            api.patch(&found.path, &json!({"metadata": {"annotations": annotations, "labels": {"app.kubernetes.io/managed-by": "Helm"}}})).await?;
        }
    }
    if let Some(namespace) = former.release.as_ref().filter(|_| !former.is_uninstalled) {
        Release::forget(api, name, namespace).await?;
    }
    let mut kept = Note {
        is_uninstalled: true,
        created: pruning.keep.clone(),
        highest: note.highest,
        release: note.release,
        ..Note::default()
    };
    kept.created.retain(|key| !leaving.heirs.contains_key(key));
    match kept.created.is_empty() {
        true => notes::forget(api, name).await,
        false => notes::write(api, name, &kept).await,
    }
}

/// Each kind of object goes while those that it depends on are still there.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    CustomResources,
    Definitions,
    Hooks,
    Workloads,
    Rest,
}

impl Stage {
    fn of(found: &Found) -> Self {
        let group = found.object["apiVersion"]
            .as_str()
            .and_then(|it| it.split('/').next());
        match group {
            _ if found.is_custom => Self::CustomResources,
            Some("admissionregistration.k8s.io" | "apiregistration.k8s.io") => Self::Hooks,
            Some("apiextensions.k8s.io") => Self::Definitions,
            Some("apps" | "batch") => Self::Workloads,
            _ if found.object["kind"] == "Pod" => Self::Workloads,
            _ => Self::Rest,
        }
    }
}

/// Returns once they are gone, with their pods.
async fn delete(run: &ApplyContext<'_>, leaving: &LeavingAddon, objects: &[Found]) -> Result<()> {
    // A pod on a dead node never ends.
    let pods_can_end = run
        .desired
        .cluster
        .is_some_and(|it| it.nodes.iter().all(|node| node.is_ready()));
    for found in objects {
        let policy = if Stage::of(found) == Stage::Workloads && pods_can_end {
            "Foreground"
        } else {
            "Background"
        };
        run.api
            .delete(
                &found
                    .path
                    .clone()
                    .with(format!("propagationPolicy={policy}")),
            )
            .await?;
    }
    for found in objects {
        watch::until(
            run.api,
            std::slice::from_ref(&found.path),
            leaving.timeout,
            async || {
                let left = run.api.find::<Value>(&found.path).await?;
                let left =
                    left.filter(|it| it["metadata"]["uid"] == found.object["metadata"]["uid"]);
                Ok(left.map_or(Ok(()), |object| {
                    let finalizers = Vec::from_iter(
                        items(&object["metadata"]["finalizers"])
                            .iter()
                            .filter_map(Value::as_str),
                    );
                    Err(format!(
                        "{} is still there, held by [{}]",
                        found.title(),
                        finalizers.join(", ")
                    ))
                }))
            },
        )
        .await?;
    }
    Ok(())
}
