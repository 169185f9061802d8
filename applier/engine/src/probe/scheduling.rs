//! Proves that the controllers make pods and that the scheduler looks at them, which the probe's own pod does not need.
//!
//! It uses a Deployment whose pod fits no node, so nothing is started.

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet},
    core::v1,
};
use kbundle_bundles::Digest;
use kbundle_planner::kube::objects::{items, text};
use kbundle_protocol::PROBE_PREFIX;
use serde_json::{Value, json};

use super::{
    outcome::{Failure, Hop},
    pod::Pod,
    request::Probe,
};
use crate::{
    kube::{api::Api, path, watch},
    transport::Disconnected,
};

const LABEL: &str = "kbundle/probe";
const NO_POD: &str = "the controller manager has made no pod for a Deployment";

/// What was seen to work. Where admission refused the rest, its words are given.
pub enum Shown {
    Both,
    Controllers(String),
    Neither(String),
}

pub async fn prove(probe: &Probe<'_>) -> Result<Shown> {
    // Always the same for a node, so that its next probe finds what a killed run left.
    let name = format!(
        "{PROBE_PREFIX}{}",
        Digest::of(probe.node.name.as_str()).short()
    );
    let (api, labels) = (probe.api, json!({LABEL: name}));
    let mut spec = Pod::new(probe, probe.node)?.spec();
    (
        spec["nodeName"],
        spec["activeDeadlineSeconds"],
        spec["nodeSelector"],
    ) = (Value::Null, Value::Null, labels.clone());
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let deployment = json!({"metadata": {"name": name, "labels": labels}, "spec": {"selector": {"matchLabels": labels}, "template": template}});
    let selector = format!("{LABEL}={name}");

    remove(api, &selector).await?;
    let path = path::system::<Deployment>().named(&name);
    let its_pods = path::system::<v1::Pod>().labels(&selector);
    let watched = [path.clone(), its_pods.clone()];
    let seen = watch::until(api, &watched, probe.limit, async || {
        let Some(found) = api.find::<Value>(&path).await? else {
            let created = api
                .try_create(
                    &path::system::<Deployment>().with("timeout=4s"),
                    &deployment,
                )
                .await?;
            return Ok(match created {
                // A request that was sent again is refused for its own sake.
                Err(refusal) if api.find::<Value>(&path).await?.is_none() => {
                    Ok(Shown::Neither(refusal))
                }
                _ => Err(NO_POD.to_owned()),
            });
        };
        let condition = |object: &Value, kind: &str| {
            let mut all = items(&object["status"]["conditions"]).iter();
            all.find(|it| it["type"] == kind)
                .map(|it| text(&it["message"]).to_owned())
        };
        let pods: Vec<Value> = api.list(&its_pods).await?;
        Ok(match pods.first() {
            Some(pod) if condition(pod, "PodScheduled").is_some() => Ok(Shown::Both),
            Some(_) => Err("the scheduler has not looked at a Deployment's pod".to_owned()),
            None => condition(&found, "ReplicaFailure")
                .map(Shown::Controllers)
                .ok_or(NO_POD.to_owned()),
        })
    })
    .await;
    if seen.as_ref().is_err_and(|error| error.is::<Disconnected>()) {
        return seen;
    }
    let removed = remove(api, &selector).await;
    let shown = seen.map_err(|error| Failure::new(Hop::Scheduling, format!("{error:#}")))?;
    removed.context("removing the probe's Deployment")?;
    Ok(shown)
}

/// It does not count on the garbage collector, which is among the controllers.
async fn remove(api: &Api<'_>, selector: &str) -> Result<()> {
    for collection in [
        path::system::<Deployment>(),
        path::system::<ReplicaSet>(),
        path::system::<v1::Pod>(),
    ] {
        api.delete(&collection.labels(selector)).await?;
    }
    Ok(())
}

/// Deletes those of all nodes.
pub async fn sweep(api: &Api<'_>) -> Result<()> {
    remove(api, LABEL).await
}
