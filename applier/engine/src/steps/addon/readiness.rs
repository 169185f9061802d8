//! Waits for an add-on's objects, and says why they are not ready.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{Event, Pod};
use kbundle_addons::{Document, ObjectName};
use kbundle_planner::{
    kube::objects::{PodState, controller},
    text,
};
use serde_json::Value;

use super::Installer;
use crate::kube::{
    path::{self, ApiPath},
    watch,
};

/// Lines of each kind in an explanation.
const SHOWN: usize = 8;

impl Installer<'_> {
    pub async fn await_objects(&self, documents: &[&Document]) -> Result<()> {
        let names = documents.iter().flat_map(|it| it.names());
        let collections = names.filter_map(|name| Some(self.path(&name)?.collection()));
        let collections = BTreeMap::from_iter(collections.map(|it| (it.to_string(), it)));
        let watched = Vec::from_iter(collections.into_values());
        watch::until(self.run.api, &watched, self.due.timeout, async || {
            for name in documents.iter().flat_map(|it| it.names()) {
                let Some(path) = self.path(&name) else {
                    continue;
                };
                let stranded = self.stranded(&name).await?;
                match self.run.api.find::<Value>(&path).await? {
                    Some(object) if has_condition(&object, "Failed") => bail!("{name} has failed"),
                    Some(object) if !has_rolled_out(&name.kind, &object, stranded) => {
                        return Ok(Err(format!("{name} is not ready")));
                    }
                    // A Job may delete itself when it is done.
                    _ => {}
                }
            }
            Ok(Ok(()))
        })
        .await
    }

    /// How many of a DaemonSet's pods lie on dead nodes, where they cannot turn ready.
    async fn stranded(&self, name: &ObjectName) -> Result<u64> {
        let (desired, mut count) = (self.run.desired, 0);
        let nodes = desired
            .cluster
            .into_iter()
            .flat_map(|cluster| &cluster.nodes)
            .filter(|it| name.kind == "DaemonSet" && !it.is_ready());
        for dead in nodes
            .map(|it| &it.name)
            .filter(|dead| desired.selected().all(|node| node.name.as_str() != *dead))
        {
            let path = path::within::<Pod>(&self.namespace_of(name)).on_node(Some(dead));
            let pods: Vec<Value> = self.run.api.list(&path).await?;
            count += u64::from(
                pods.iter()
                    .any(|pod| controller(pod).is_some_and(|it| it["name"] == *name.name)),
            );
        }
        Ok(count)
    }

    /// `None` for a kind that is ready once it exists.
    pub fn path(&self, name: &ObjectName) -> Option<ApiPath> {
        let namespace = match (&*name.group, &*name.kind) {
            _ if name.is_definition() => None,
            ("apps", "DaemonSet" | "Deployment" | "StatefulSet")
            | ("batch", "Job")
            | ("", "Pod") => Some(self.namespace_of(name)),
            _ => return None,
        };
        Some(path::built_in(&name.group, &name.kind, namespace.as_deref()).named(&name.name))
    }

    /// Its pods that are not ready with their warnings, and the warnings about its other objects since the step `began`.
    /// What cannot be read is left out.
    pub async fn explain(&self, documents: &[Document], began: SystemTime) -> String {
        let began = text::timestamp(began);
        let names: Vec<_> = documents.iter().flat_map(Document::names).collect();
        // Controllers name a pod for what it belongs to.
        let is_ours = |name: &str| names.iter().any(|it| name.starts_with(&it.name));
        let (api, mut pods, mut warnings) = (self.run.api, Vec::new(), BTreeMap::new());
        for namespace in names
            .iter()
            .map(|it| self.namespace_of(it))
            .collect::<BTreeSet<_>>()
        {
            let found = api
                .list::<PodState>(
                    &path::within::<Pod>(&namespace).fields("status.phase!=Succeeded"),
                )
                .await;
            let troubled = found
                .into_iter()
                .flatten()
                .filter(|pod| is_ours(pod.name()) && !pod.is_ready() && !pod.is_ending());
            let troubled = Vec::from_iter(troubled);
            pods.extend(
                troubled
                    .iter()
                    .map(|pod| format!("\npod {}", pod.trouble())),
            );
            let events = api
                .list::<Value>(&path::within::<Event>(&namespace).fields("type=Warning"))
                .await;
            for event in events.into_iter().flatten() {
                let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
                let (object, time) = (
                    text(&event["involvedObject"]["name"]),
                    text(&event["lastTimestamp"]).max(text(&event["eventTime"])),
                );
                let about = &event["involvedObject"];
                let is_current = match about["kind"] == "Pod" {
                    true => troubled
                        .iter()
                        .any(|pod| about["uid"].as_str() == pod.uid()),
                    false => is_ours(&object) && time >= began,
                };
                if is_current {
                    warnings.insert(
                        (time, text(&event["message"])),
                        format!(
                            "\n{object}: {}: {}",
                            text(&event["reason"]),
                            text(&event["message"])
                        ),
                    );
                }
            }
        }
        pods.into_iter()
            .take(SHOWN)
            .chain(warnings.into_values().rev().take(SHOWN))
            .collect()
    }
}

pub fn has_condition(object: &Value, kind: &str) -> bool {
    let conditions = object["status"]["conditions"].as_array();
    conditions
        .into_iter()
        .flatten()
        .any(|it| it["type"] == kind && it["status"] == "True")
}

/// Whether an object is ready in its latest form. `stranded` of a DaemonSet's pods need not be.
pub fn has_rolled_out(kind: &str, object: &Value, stranded: u64) -> bool {
    let (spec, status) = (&object["spec"], &object["status"]);
    let count = |key: &str| status[key].as_u64().unwrap_or(0);
    let is_observed = status["observedGeneration"] == object["metadata"]["generation"];
    let rolls = spec["updateStrategy"]["type"] != "OnDelete";
    match kind {
        "CustomResourceDefinition" => has_condition(object, "Established"),
        "Job" => has_condition(object, "Complete") || spec["suspend"] == true,
        "Pod" => has_condition(object, "Ready") || status["phase"] == "Succeeded",
        "DaemonSet" => {
            let wanted = count("desiredNumberScheduled").saturating_sub(stranded);
            is_observed
                && count("numberAvailable") >= wanted
                && (!rolls || count("updatedNumberScheduled") >= wanted)
        }
        _ => {
            let wanted = spec["replicas"].as_u64().unwrap_or(1);
            let held_back = spec["updateStrategy"]["rollingUpdate"]["partition"]
                .as_u64()
                .unwrap_or(0);
            is_observed
                && count("replicas") == wanted
                && count("availableReplicas") == wanted
                && (!rolls || count("updatedReplicas") + held_back >= wanted)
        }
    }
}
