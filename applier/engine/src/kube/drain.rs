//! Empties a node through the eviction API, which respects disruption budgets.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail};
use kbundle_planner::kube::objects::{
    CORDONED, KubeNode, controller, full_name, has_ended, is_ready, items, text, trouble,
};
use serde_json::{Value, json};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::Instant,
};

use super::{
    api::Api,
    path,
    placement::{Placement, Stranded, siblings},
    requests::{self, pods_on},
    watch::Watcher,
};

/// How long a replacement may find no node, or an unknown controller make none, before that is taken for good.
const GRACE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[error("after {seconds} seconds, these pods have not left, or have not been replaced:{pods}")]
pub struct Stuck {
    seconds: u64,
    pods: String,
}

pub async fn cordon(api: &Api<'_>, node: &str) -> Result<()> {
    let path = requests::node(node);
    if !api.get::<KubeNode>(&path).await?.unschedulable {
        let patch = json!({"metadata": {"annotations": {CORDONED: "true"}}, "spec": {"unschedulable": true}});
        api.patch(&path, &patch).await?;
    }
    Ok(())
}

/// Lifts only kbundle's own cordon.
pub async fn uncordon(api: &Api<'_>, node: &str) -> Result<()> {
    let path = requests::node(node);
    if api
        .get::<KubeNode>(&path)
        .await?
        .annotations
        .contains_key(CORDONED)
    {
        let patch =
            json!({"metadata": {"annotations": {CORDONED: null}}, "spec": {"unschedulable": null}});
        api.patch(&path, &patch).await?;
    }
    Ok(())
}

/// A lock for each controller, so that nodes which are drained together do not each take one of its pods.
#[derive(Default)]
pub struct Turns(RefCell<BTreeMap<String, Arc<Mutex<()>>>>);

/// One controller's pods on the node, which leave in turn.
struct Queue {
    turn: Arc<Mutex<()>>,
    pods: Vec<Value>,
    /// The last one to have left, and how many of the controller's pods were ready before it did.
    awaited: Option<(Value, usize, OwnedMutexGuard<()>)>,
    hopeless_since: Option<Instant>,
}

impl Queue {
    /// Takes the next step. It says what it waits for, unless it is done.
    async fn advance(
        &mut self,
        api: &Api<'_>,
        present: &BTreeSet<&str>,
        stranded: Stranded,
        stayed: &mut Vec<String>,
    ) -> Result<Option<String>> {
        let is_present = |pod: &Value| present.contains(text(&pod["metadata"]["uid"]));
        self.pods.retain(is_present);
        if let Some((pod, ready, _)) = &self.awaited {
            let (pod, ready) = (pod.clone(), *ready);
            if is_present(&pod) {
                return Ok(Some(format!("{}: it is still ending", full_name(&pod))));
            }
            let mut others = if ready == 0 {
                Vec::new()
            } else {
                siblings(api, &pod).await?
            };
            others.retain(|other| {
                other["metadata"]["deletionTimestamp"].is_null() && !has_ended(other)
            });
            if others.iter().filter(|other| is_ready(other)).count() < ready
                && !is_scaled_below(api, &pod, ready).await?
            {
                let lacks_a_node = |other: &Value| {
                    items(&other["status"]["conditions"])
                        .iter()
                        .any(|it| it["reason"] == "Unschedulable")
                };
                let since = self.hopeless_since.take().unwrap_or_else(Instant::now);
                // The controller of a workflow's pod, say, makes no other.
                let is_unreplaced = others.iter().all(is_ready)
                    && controller(&pod)
                        .is_some_and(|it| !["apps/v1", "v1"].contains(&text(&it["apiVersion"])));
                self.hopeless_since =
                    (is_unreplaced || others.iter().any(lacks_a_node)).then_some(since);
                if self.hopeless_since.is_none_or(|since| {
                    (is_unreplaced || stranded == Stranded::Stay) && since.elapsed() < GRACE
                }) {
                    let why = others
                        .iter()
                        .find(|other| !is_ready(other))
                        .map_or("none has been made".to_owned(), trouble);
                    return Ok(Some(format!(
                        "{}: its replacement is not ready: {why}",
                        full_name(&pod)
                    )));
                } else if stranded == Stranded::Stay && !is_unreplaced {
                    stayed.extend(self.pods.drain(..).map(|pod| full_name(&pod)));
                }
            }
            (self.awaited, self.hopeless_since) = (None, None);
        }
        let Some(pod) = self.pods.last() else {
            return Ok(None);
        };
        let name = full_name(pod);
        let Ok(turn) = self.turn.clone().try_lock_owned() else {
            return Ok(Some(format!(
                "{name}: a pod of the same owner is leaving another node"
            )));
        };
        // A Job's pod is not replaced once its work is done.
        let ready = match controller(pod) {
            Some(owner) if owner["kind"] != "Job" => siblings(api, pod)
                .await?
                .into_iter()
                .filter(is_ready)
                .count(),
            _ => 0,
        };
        Ok(Some(match api.evict(&pod["metadata"]).await? {
            Some(refusal) => format!("{name}: {refusal}"),
            None => {
                self.awaited = self.pods.pop().map(|pod| (pod, ready, turn));
                format!("{name}: it is still ending")
            }
        }))
    }
}

/// An autoscaler or a rollout may have lowered the number of pods since.
async fn is_scaled_below(api: &Api<'_>, pod: &Value, ready: usize) -> Result<bool> {
    let Some(owner) = controller(pod).filter(|owner| owner["apiVersion"] == "apps/v1") else {
        return Ok(false);
    };
    let owners = path::built_in(
        "apps",
        text(&owner["kind"]),
        pod["metadata"]["namespace"].as_str(),
    );
    let found = api
        .find::<Value>(&owners.named(text(&owner["name"])))
        .await?;
    Ok(found.is_none_or(|owner| owner["spec"]["replicas"].as_u64() < Some(ready as u64)))
}

/// Cordons the node, and returns when its pods are gone and replaced. It names those that it found no room for.
/// `spared` are those that the plan said would stay, although an earlier drain may since have made room for them.
pub async fn drain(
    api: &Api<'_>,
    node: &str,
    limit: Duration,
    stranded: Stranded,
    spared: &[Value],
    turns: &Turns,
) -> Result<Vec<String>> {
    cordon(api, node).await?;
    let start = Instant::now();
    // A pod that tolerates the cordon comes back under another UID, and is not chased.
    let node_pods = Placement::read(api)
        .await?
        .node_pods(api, node, stranded)
        .await?;
    let mut by_owner: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    let is_spared = |pod: &Value| {
        spared
            .iter()
            .any(|it| it["metadata"]["uid"] == pod["metadata"]["uid"])
    };
    for pod in node_pods.leaving.into_iter().filter(|pod| !is_spared(pod)) {
        let owner = text(&controller(&pod).unwrap_or(&pod["metadata"])["uid"]).to_owned();
        by_owner.entry(owner).or_default().push(pod);
    }
    let queue = |(owner, pods)| Queue {
        turn: turns.0.borrow_mut().entry(owner).or_default().clone(),
        pods,
        awaited: None,
        hopeless_since: None,
    };
    let (mut queues, mut stayed) = (Vec::from_iter(by_owner.into_iter().map(queue)), Vec::new());
    // Replacements start on any node.
    let watched = [path::all::<k8s_openapi::api::core::v1::Pod>()];
    let mut watcher = Watcher::new(api, &watched);
    loop {
        let pods = pods_on(api, node).await?;
        let present = pods
            .iter()
            .map(|pod| text(&pod["metadata"]["uid"]))
            .collect();
        let mut waits = String::new();
        for queue in &mut queues {
            waits.extend(
                queue
                    .advance(api, &present, stranded, &mut stayed)
                    .await?
                    .map(|wait| format!("\n{wait}")),
            );
        }
        if waits.is_empty() {
            return Ok(stayed);
        } else if start.elapsed() > limit {
            bail!(Stuck {
                seconds: limit.as_secs(),
                pods: waits
            });
        }
        crate::wait::show(Some(waits.trim_start()));
        watcher.pause().await;
    }
}
