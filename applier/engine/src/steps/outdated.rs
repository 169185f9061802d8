//! Restarts the workloads whose pods run an image that another of its name has replaced.

use std::time::SystemTime;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kbundle_planner::{
    diff::rebuilt::workload,
    kube::objects::{is_ready, trouble},
    text,
};
use serde_json::{Value, json};

use super::{addon::has_rolled_out, context::ApplyContext};
use crate::{
    kube::{path, watch},
    observe::rebuilt,
};

pub async fn restart(run: &ApplyContext<'_>) -> Result<()> {
    let (desired, api) = (run.desired, run.api);
    let dead_nodes = desired
        .cluster
        .map_or(0, |it| it.nodes.iter().filter(|it| !it.is_ready()).count());
    for key in desired.outdated.keys() {
        let pods = async || {
            let mut pods: Vec<Value> = api.list(&path::within::<Pod>(key.namespace())).await?;
            pods.retain(|pod| workload(pod).as_ref() == Some(key));
            anyhow::Ok(pods)
        };
        let count_outdated = |pods: &[Value]| {
            pods.iter()
                .filter(|pod| rebuilt::former_image(desired, pod).is_some())
                .count()
        };
        // An earlier step may have replaced them.
        let count = count_outdated(&pods().await?);
        if count == 0 {
            continue;
        }
        let annotations =
            json!({"kubectl.kubernetes.io/restartedAt": text::timestamp(SystemTime::now())});
        let path = path::workload(key);
        api.patch(
            &path,
            &json!({"spec": {"template": {"metadata": {"annotations": annotations}}}}),
        )
        .await?;
        watch::until(
            api,
            &[path.clone(), path::within::<Pod>(key.namespace())],
            desired.inventory.upgrade.return_timeout * count as u32,
            async || {
                let (object, pods) = (api.get(&path).await?, pods().await?);
                if has_rolled_out(key.kind(), &object, dead_nodes as u64)
                    && count_outdated(&pods) == 0
                {
                    return Ok(Ok(()));
                }
                let why = pods
                    .iter()
                    .find(|pod| !is_ready(pod))
                    .map(|pod| format!("\npod {}", trouble(pod)));
                Ok(Err(format!(
                    "{key} does not run the new image{}",
                    why.unwrap_or_default()
                )))
            },
        )
        .await?;
    }
    Ok(())
}
