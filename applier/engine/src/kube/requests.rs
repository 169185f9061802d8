//! Requests that several commands make.

use std::{collections::BTreeMap, fmt::Display};

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::{ConfigMap, Node, Pod, Secret},
};
use kbundle_planner::{
    kube::{
        Loaded, Record, kube_proxy,
        objects::{KubeNode, Token},
    },
    text,
};
use kbundle_protocol::Stored;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    api::Api,
    path::{self, ApiPath},
};

pub const RECORD: &str = "kbundle";
pub const LOADED: &str = "kbundle-images";
/// A ConfigMap that says which snapshot the cluster came from, until all control planes have joined.
pub const UNFINISHED_RESTORE: &str = "kbundle-restore";

pub fn node(name: impl Display) -> ApiPath {
    path::all::<Node>().named(name)
}

/// A ConfigMap in `kube-system`.
pub fn config_map(name: &str) -> ApiPath {
    path::system::<ConfigMap>().named(name)
}

pub fn coredns() -> ApiPath {
    path::system::<Deployment>().named("coredns")
}

pub fn kube_proxy_set() -> ApiPath {
    path::system::<DaemonSet>().named(kube_proxy::NAME)
}

/// One entry of a ConfigMap, if both exist.
pub async fn entry(api: &Api<'_>, map: &ApiPath, key: &str) -> Result<Option<String>> {
    Ok(api
        .find::<ConfigMap>(map)
        .await?
        .and_then(|map| map.data?.remove(key)))
}

pub async fn nodes(api: &Api<'_>) -> Result<Vec<KubeNode>> {
    api.list(&path::all::<Node>()).await
}

pub async fn pods_on(api: &Api<'_>, node: &str) -> Result<Vec<Value>> {
    let pods: Vec<BarePod> = api.list(&path::all::<Pod>().on_node(Some(node))).await?;
    pods.into_iter().map(BarePod::into_value).collect()
}

/// A pod whose `managedFields` are never parsed. They are half of its bytes, and most of its objects.
#[derive(Deserialize)]
struct BarePod {
    metadata: BTreeMap<String, Box<RawValue>>,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl BarePod {
    fn into_value(mut self) -> Result<Value> {
        self.metadata.remove("managedFields");
        let mut pod = Value::from_iter([("spec", self.spec), ("status", self.status)]);
        for (key, raw) in self.metadata {
            pod["metadata"][key] = serde_json::from_str(raw.get())?;
        }
        Ok(pod)
    }
}

/// Deletes a Node and its pods, which a node of the same name would otherwise inherit.
pub async fn delete_node(api: &Api<'_>, name: &str) -> Result<()> {
    api.delete(&node(name)).await?;
    for pod in pods_on(api, name).await? {
        api.delete(&path::of::<Pod>(&pod["metadata"]).with("gracePeriodSeconds=0"))
            .await?;
    }
    Ok(())
}

pub async fn tokens(api: &Api<'_>) -> Result<Vec<Token>> {
    let path = path::system::<Secret>().fields("type=bootstrap.kubernetes.io/token");
    api.list(&path).await
}

pub async fn forget_restore(api: &Api<'_>) -> Result<()> {
    api.delete(&config_map(UNFINISHED_RESTORE)).await
}

pub async fn write_record(api: &Api<'_>, record: &Record) -> Result<()> {
    let data = json!({"record": text::json(&record.versioned())});
    let object = json!({"metadata": {"name": RECORD}, "data": data});
    api.put(&path::system::<ConfigMap>(), &object).await
}

pub async fn write_loaded(api: &Api<'_>, loaded: &Loaded) -> Result<()> {
    let data = json!({"images": serde_json::to_string(&loaded.versioned())?});
    api.put(
        &path::system::<ConfigMap>(),
        &json!({"metadata": {"name": LOADED}, "data": data}),
    )
    .await
}
