//! Empties a node through the eviction API, which respects disruption budgets.

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{NODES, api::Api, objects::List};

/// On a Node that kbundle cordoned, so that a later run tells that from the user's cordon.
pub const CORDONED: &str = "kbundle/cordoned";

#[derive(Debug, thiserror::Error)]
#[error("after {seconds} seconds, these pods have not left:{pods}")]
pub struct Stuck {
    seconds: u64,
    pods: String,
}

pub const STUCK_REMEDY: &str = "make room for them or relax their disruption budgets, then run the same command again; `drain-timeout` under [upgrade] sets the time";

pub async fn cordon(api: &Api<'_>, node: &str) -> Result<()> {
    let path = format!("{NODES}/{node}");
    if api.get::<Value>(&path).await?["spec"]["unschedulable"] != true {
        let patch = json!({"metadata": {"annotations": {CORDONED: "true"}}, "spec": {"unschedulable": true}});
        api.patch(&path, &patch).await?;
    }
    Ok(())
}

/// Lifts only kbundle's own cordon.
pub async fn uncordon(api: &Api<'_>, node: &str) -> Result<()> {
    let path = format!("{NODES}/{node}");
    if api.get::<Value>(&path).await?["metadata"]["annotations"][CORDONED].is_string() {
        let patch =
            json!({"metadata": {"annotations": {CORDONED: null}}, "spec": {"unschedulable": null}});
        api.patch(&path, &patch).await?;
    }
    Ok(())
}

/// The pods that a drain evicts: not those of DaemonSets, static ones or finished ones.
pub async fn movable_pods(api: &Api<'_>, node: &str) -> Result<Vec<Value>> {
    let mut pods = api
        .get::<List<Value>>(&format!(
            "/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"
        ))
        .await?
        .items;
    pods.retain(|pod| {
        let mut owners = pod["metadata"]["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten();
        let belongs_here =
            owners.any(|owner| owner["kind"] == "DaemonSet" || owner["kind"] == "Node");
        !belongs_here && pod["status"]["phase"] != "Succeeded" && pod["status"]["phase"] != "Failed"
    });
    Ok(pods)
}

/// `NAMESPACE/NAME`.
pub fn pod_name(pod: &Value) -> String {
    let text = |key: &str| pod["metadata"][key].as_str().unwrap_or_default();
    format!("{}/{}", text("namespace"), text("name"))
}

/// Cordons the node, and returns when its pods are gone.
pub async fn drain(api: &Api<'_>, node: &str, limit: Duration) -> Result<()> {
    cordon(api, node).await?;
    let start = Instant::now();
    // A pod that tolerates the cordon comes back under another UID, and is not chased.
    let mut pods = movable_pods(api, node).await?;
    let first: Vec<_> = pods
        .iter()
        .map(|pod| pod["metadata"]["uid"].clone())
        .collect();
    while !pods.is_empty() {
        let mut reasons = String::new();
        for pod in &pods {
            let refusal = match pod["metadata"]["deletionTimestamp"] {
                Value::Null => api.evict(&pod["metadata"]).await?,
                _ => None,
            };
            reasons += &format!(
                "\n{}: {}",
                pod_name(pod),
                refusal.as_deref().unwrap_or("it is still ending")
            );
        }
        if start.elapsed() > limit {
            bail!(Stuck {
                seconds: limit.as_secs(),
                pods: reasons
            });
        }
        sleep(Duration::from_millis(500) + start.elapsed().min(Duration::from_secs(90)) / 20).await;
        pods = movable_pods(api, node).await?;
        pods.retain(|pod| first.contains(&pod["metadata"]["uid"]));
    }
    Ok(())
}
