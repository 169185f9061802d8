//! Requests that several commands make.

use anyhow::Result;
use kbundle_planner::{
    kube::{
        Record,
        objects::{KubeNode, List, Token},
    },
    text,
};
use kbundle_protocol::Stored;
use serde_json::{Value, json};

use super::api::Api;

pub const SYSTEM_CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";
pub const SYSTEM_SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
pub const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";
pub const NODES: &str = "/api/v1/nodes";
pub const COREDNS: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
pub const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";
pub const RECORD: &str = "kbundle";
/// A ConfigMap that says which snapshot the cluster came from, until all control planes have joined.
pub const UNFINISHED_RESTORE: &str = "kbundle-restore";

pub async fn nodes(api: &Api<'_>) -> Result<Vec<KubeNode>> {
    Ok(api.get::<List<KubeNode>>(NODES).await?.items)
}

pub async fn pods_on(api: &Api<'_>, node: &str) -> Result<Vec<Value>> {
    api.list(&format!(
        "/api/v1/pods?fieldSelector=spec.nodeName%3D{node}"
    ))
    .await
}

/// Deletes a Node and its pods, which a node of the same name would otherwise inherit.
pub async fn delete_node(api: &Api<'_>, name: &str) -> Result<()> {
    api.delete(&format!("{NODES}/{name}")).await?;
    for pod in pods_on(api, name).await? {
        let [namespace, name] =
            ["namespace", "name"].map(|key| pod["metadata"][key].as_str().unwrap_or_default());
        api.delete(&format!(
            "/api/v1/namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0"
        ))
        .await?;
    }
    Ok(())
}

pub async fn tokens(api: &Api<'_>) -> Result<Vec<Token>> {
    let path = format!("{SYSTEM_SECRETS}?fieldSelector=type%3Dbootstrap.kubernetes.io%2Ftoken");
    Ok(api.get::<List<Token>>(&path).await?.items)
}

pub async fn forget_restore(api: &Api<'_>) -> Result<()> {
    api.delete(&format!("{SYSTEM_CONFIG_MAPS}/{UNFINISHED_RESTORE}"))
        .await
}

pub async fn write_record(api: &Api<'_>, record: &Record) -> Result<()> {
    let data = json!({"record": text::json(&record.versioned())});
    let object = json!({"metadata": {"name": RECORD}, "data": data});
    api.put(SYSTEM_CONFIG_MAPS, &object).await
}
