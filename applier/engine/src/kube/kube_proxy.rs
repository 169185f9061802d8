//! Lists kube-proxy's pods.

use anyhow::Result;
use kbundle_planner::kube::kube_proxy::NAME;
use serde_json::Value;

use super::{api::Api, requests::SYSTEM_PODS};

/// kube-proxy's pods on one node or on all, but for those that are ending.
pub async fn pods(api: &Api<'_>, node: Option<&str>) -> Result<Vec<Value>> {
    let place = node
        .map(|node| format!("&fieldSelector=spec.nodeName%3D{node}"))
        .unwrap_or_default();
    let mut pods: Vec<Value> = api
        .list(&format!(
            "{SYSTEM_PODS}?labelSelector=k8s-app%3D{NAME}{place}"
        ))
        .await?;
    pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    Ok(pods)
}
