//! The pods behind the cluster's DNS Service.

use anyhow::Result;
use kbundle_planner::kube::{
    dns::Server,
    objects::{items, text},
};
use serde_json::Value;

use super::api::Api;

/// Also in the selector of its pods.
pub const SERVICE: &str = "kube-dns";
pub const BUDGETS: &str = "/apis/policy/v1/namespaces/kube-system/poddisruptionbudgets";

pub async fn servers(api: &Api<'_>) -> Result<Vec<Server>> {
    let slices = format!(
        "/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3D{SERVICE}"
    );
    let slices = api.list::<Value>(&slices).await?;
    let server = |endpoint: &Value| {
        Some(Server {
            node: text(&endpoint["nodeName"]).to_owned(),
            ip: text(&endpoint["addresses"][0]).parse().ok()?,
        })
    };
    let endpoints = slices.iter().flat_map(|slice| items(&slice["endpoints"]));
    Ok(endpoints
        .filter(|it| it["conditions"]["ready"] != false)
        .filter_map(server)
        .collect())
}

/// Whether any disruption budget may cover them. The API evicts no pod that has two.
pub async fn has_budget(api: &Api<'_>) -> Result<bool> {
    let may_cover = |budget: &Value| {
        let selector = &budget["spec"]["selector"];
        let mut labels = selector["matchLabels"].as_object().into_iter().flatten();
        selector.is_object() && labels.all(|(key, value)| key == "k8s-app" && value == SERVICE)
    };
    Ok(api.list(BUDGETS).await?.iter().any(may_cover))
}
