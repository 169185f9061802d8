//! Waits until the workers' kubelets notice new pods again.
//!
//! With each restart of its API server, a kubelet waits longer before it watches again: up to two minutes, while its Node is ready.
//! Each is given a pod that does not fit its node, so that it answers and starts nothing.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1;
use kbundle_planner::{
    kube::objects::{has_ended, text},
    text::host_list,
};
use serde_json::{Value, json};

use super::{
    pod::{self, Pod},
    request::Probe,
};
use crate::{
    kube::{self, api::Api, path},
    wait::until_within,
};

const LIMIT: Duration = Duration::from_mins(3);

/// `probe` gives the pods' image. Returns the workers for which admission refused the pod.
pub async fn await_workers(probe: &Probe<'_>) -> Result<Vec<String>> {
    let api = probe.api;
    let create = async |worker: String| {
        let mut manifest = Pod::new(probe, probe.node)?.manifest();
        manifest["spec"]["nodeName"] = json!(worker);
        manifest["spec"]["nodeSelector"] = json!({"kbundle/probe": "nowhere"});
        let pods = path::system::<v1::Pod>().with("timeout=4s");
        let created = api.try_create(&pods, &manifest).await?;
        anyhow::Ok(created.is_err().then_some(worker))
    };
    let refused = try_join_all(ready_workers(api).await?.into_iter().map(create)).await?;
    let answered = until_within(LIMIT, async || {
        let (workers, pods) = (ready_workers(api).await?, pod::list(api, None).await?);
        let is_unseen = |pod: &&Value| !has_ended(pod) && pod["status"]["startTime"].is_null();
        let nodes = pods.iter().filter(is_unseen);
        let nodes = nodes.map(|pod| text(&pod["spec"]["nodeName"]));
        let behind = Vec::from_iter(nodes.filter(|it| workers.contains(*it)));
        Ok(match behind.is_empty() {
            true => Ok(()),
            false => Err(format!("no new pod is noticed on {}", host_list(&behind))),
        })
    })
    .await;
    answered.and(pod::sweep(api, None).await)?;
    Ok(refused.into_iter().flatten().collect())
}

async fn ready_workers(api: &Api<'_>) -> Result<BTreeSet<String>> {
    let nodes = kube::nodes(api).await?.into_iter();
    let workers = nodes.filter(|it| it.is_ready() && !it.is_control_plane());
    Ok(workers.map(|it| it.name).collect())
}
