//! The pods behind the cluster's DNS Service.

use anyhow::Result;
use k8s_openapi::api::{
    discovery::v1::{Endpoint, EndpointSlice},
    policy::v1::PodDisruptionBudget,
};
use kbundle_planner::kube::dns::Server;

use super::{api::Api, path};

/// Also in the selector of its pods.
pub const SERVICE: &str = "kube-dns";

pub async fn servers(api: &Api<'_>) -> Result<Vec<Server>> {
    let slices =
        path::system::<EndpointSlice>().labels(&format!("kubernetes.io/service-name={SERVICE}"));
    let server = |endpoint: Endpoint| {
        Some(Server {
            node: endpoint.node_name.unwrap_or_default(),
            ip: endpoint.addresses.first()?.parse().ok()?,
        })
    };
    let is_ready = |it: &Endpoint| {
        it.conditions
            .as_ref()
            .is_none_or(|it| it.ready != Some(false))
    };
    let endpoints = api
        .list::<EndpointSlice>(&slices)
        .await?
        .into_iter()
        .flat_map(|slice| slice.endpoints);
    Ok(endpoints.filter(is_ready).filter_map(server).collect())
}

/// Whether any disruption budget may cover them. The API evicts no pod that has two.
pub async fn has_budget(api: &Api<'_>) -> Result<bool> {
    let budgets: Vec<PodDisruptionBudget> =
        api.list(&path::system::<PodDisruptionBudget>()).await?;
    let mut selectors = budgets
        .into_iter()
        .filter_map(|budget| budget.spec?.selector);
    Ok(selectors.any(|it| {
        it.match_labels
            .iter()
            .flatten()
            .all(|(key, value)| key == "k8s-app" && value == SERVICE)
    }))
}
