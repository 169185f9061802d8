//! Tells whether a kubelet has come back.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::{api::coordination::v1, apimachinery::pkg::apis::meta::v1::MicroTime};
use kbundle_manifests::inventory::Inventory;
use kbundle_planner::kube::objects::KubeNode;

use super::{
    api::Api,
    path::{self, ApiPath},
    requests, watch,
};
use crate::wait::TIME_LIMIT;

/// Waits until the node's kubelet renews its lease, and `check` is content with its Node.
/// A kubelet that has died stays Ready for a while, but renews no lease.
pub async fn await_kubelet(
    api: &Api<'_>,
    node: &str,
    limit: Duration,
    check: impl Fn(Option<&KubeNode>) -> Result<Result<(), String>>,
) -> Result<()> {
    let path = path::within::<v1::Lease>("kube-node-lease").named(node);
    let before = renewal(api, &path).await?;
    let watched = [path.clone(), requests::node(node)];
    watch::until(api, &watched, limit, async || {
        let object = api.find::<KubeNode>(&requests::node(node)).await?;
        let checked = check(object.as_ref())?;
        Ok(match object {
            None => Err("the node has not registered".to_owned()),
            Some(_) if renewal(api, &path).await? == before => {
                Err("the kubelet has not come back".to_owned())
            }
            Some(_) => checked,
        })
    })
    .await
}

/// Waits for a kubelet that was restarted with other credentials, or for another cluster.
pub async fn await_reconnection(api: &Api<'_>, inventory: &Inventory, node: &str) -> Result<()> {
    let limit = inventory.upgrade.return_timeout.max(TIME_LIMIT);
    await_kubelet(api, node, limit, |_| Ok(Ok(()))).await
}

async fn renewal(api: &Api<'_>, path: &ApiPath) -> Result<Option<MicroTime>> {
    Ok(api
        .find::<v1::Lease>(path)
        .await?
        .and_then(|lease| lease.spec?.renew_time))
}
