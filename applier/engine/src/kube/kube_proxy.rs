//! Lists kube-proxy's pods.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kbundle_planner::kube::kube_proxy::NAME;
use serde_json::Value;

use super::{api::Api, path};

/// kube-proxy's pods on one node or on all, but for those that are ending.
pub async fn pods(api: &Api<'_>, node: Option<&str>) -> Result<Vec<Value>> {
    let path = path::system::<Pod>().labels(&format!("k8s-app={NAME}"));
    let mut pods: Vec<Value> = api.list(&path.on_node(node)).await?;
    pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
    Ok(pods)
}
