//! Has a host delete old generations and their images, but none that a workload still names.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::CronJob,
    core::v1::Pod,
};
use kbundle_planner::diff::NodeDiff;
use kbundle_protocol::GarbageCollect;
use serde_json::Value;

use crate::{
    kube::path,
    operator::Event,
    steps::context::{ApplyContext, time_for},
};

pub async fn collect(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let spared = run
        .images_in_use
        .get_or_try_init(|| images_in_use(run))
        .await?
        .clone();
    let collect = GarbageCollect {
        keep: run.desired.inventory.upgrade.keep,
        current: diff.artifacts.share(),
        spared,
    };
    let agent = run.agent(diff.node);
    if let Some(damaged) = agent.send(collect, &[], time_for(diff)).await? {
        run.operator.show(Event::Warning(&format!(
            "{} keeps its old bundles, because its record of bundle {} is damaged: run `kbundle stage` with that bundle, and apply again",
            diff.node.name,
            damaged.short()
        )));
    }
    Ok(())
}

async fn images_in_use(run: &ApplyContext<'_>) -> Result<Vec<String>> {
    let mut images = BTreeSet::new();
    // Those that have no pod now, such as a CronJob between its runs, need their images later.
    for collection in &[
        path::all::<Pod>(),
        path::all::<DaemonSet>(),
        path::all::<Deployment>(),
        path::all::<StatefulSet>(),
        path::all::<CronJob>(),
    ] {
        for item in run.api.list::<Value>(collection).await? {
            find_images(&item["spec"], &mut images);
        }
    }
    Ok(images.into_iter().collect())
}

fn find_images(value: &Value, images: &mut BTreeSet<String>) {
    images.extend(value["image"].as_str().map(str::to_owned));
    let fields = value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    fields
        .chain(value.as_array().into_iter().flatten())
        .for_each(|inner| find_images(inner, images));
}
