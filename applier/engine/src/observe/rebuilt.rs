//! Finds the workloads that would go on running an image after another has taken its name.

use std::{
    collections::{BTreeMap, BTreeSet},
    slice,
};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kbundle_planner::{
    diff::rebuilt,
    kube::objects::full_name,
    model::{DesiredState, RuntimeKind},
};
use serde_json::Value;

use crate::{bundle_source::BundleSource, kube::path, operator::Event, session::Session};

/// Fills in the superseded images and the outdated workloads. `earlier` are the other bundles that hosts have run.
pub async fn examine(
    desired: &mut DesiredState<'_>,
    earlier: &[BundleSource<'_>],
    session: &Session<'_>,
) -> Result<()> {
    let now = Vec::from_iter(desired.lock.images.iter().chain(desired.loaded_images()));
    let loaded = desired
        .loaded
        .former
        .iter()
        .chain(&desired.loaded.images)
        .map(slice::from_ref);
    desired.superseded = rebuilt::superseded(
        &now,
        earlier.iter().map(|it| &it.lock.images[..]).chain(loaded),
    );
    if desired.superseded.is_empty() || desired.cluster.is_none() {
        return Ok(());
    }

    let (api, mut outdated, mut by_hand) = (&session.api, BTreeMap::new(), BTreeSet::new());
    for pod in api.list::<Value>(&path::all::<Pod>()).await? {
        match (former_image(desired, &pod), rebuilt::workload(&pod)) {
            (Some(image), Some(workload)) => _ = outdated.insert(workload, image),
            (Some(image), None) => {
                _ = by_hand.insert((format!("the pod {}", full_name(&pod)), image))
            }
            (None, _) => {}
        }
    }
    for (workload, image) in outdated.clone() {
        let found = api.find::<Value>(&path::workload(&workload)).await?;
        let held = desired
            .lock
            .addons
            .iter()
            .filter(|it| desired.holds_addon(&it.name));
        let is_held = held
            .flat_map(|it| it.images.iter().chain(&it.mentions))
            .any(|it| it.image == image);
        if is_held || !found.is_some_and(|it| rolls_by_itself(&it["spec"])) {
            outdated.remove(&workload);
            by_hand.insert((workload.to_string(), image));
        }
    }
    let warn = |text: String| session.access.operator.show(Event::Warning(&text));
    for (owner, image) in by_hand {
        warn(format!(
            "{owner} runs a former {image}, and nothing replaces it by itself: delete it or its pods when the time is right"
        ));
    }
    match desired.nodes_left_out().join(", ") {
        left_out if left_out.is_empty() || outdated.is_empty() => desired.outdated = outdated,
        left_out => warn(format!(
            "pods keep their former images until a run also includes {left_out}"
        )),
    }
    Ok(())
}

/// Only for a pod that is not on its way out, on a node that this run gives its images.
pub fn former_image(desired: &DesiredState, pod: &Value) -> Option<String> {
    let image = rebuilt::former_image(&desired.superseded, pod)?;
    let mut nodes = desired
        .selected()
        .filter(|node| node.runtime.kind != RuntimeKind::Named);
    let is_reached = nodes.any(|node| pod["spec"]["nodeName"] == node.name.as_str());
    (is_reached && pod["metadata"]["deletionTimestamp"].is_null()).then_some(image)
}

fn rolls_by_itself(spec: &Value) -> bool {
    let strategy = &spec["updateStrategy"];
    spec["paused"] != true
        && strategy["type"] != "OnDelete"
        && strategy["rollingUpdate"]["partition"].as_u64().unwrap_or(0) == 0
}
