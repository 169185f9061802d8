//! Tells whether a kubelet has come back.

use anyhow::Result;
use serde_json::Value;

use super::api::Api;

/// A kubelet's lease as it was at one moment. A kubelet that has died stays Ready for a while, but renews no lease.
pub struct Lease<'a> {
    api: &'a Api<'a>,
    path: String,
    /// Null for a node that has only just joined.
    renewed: Value,
}

impl<'a> Lease<'a> {
    pub async fn read(api: &'a Api<'a>, node: &str) -> Result<Self> {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
        Ok(Self {
            renewed: renewal(api, &path).await?,
            api,
            path,
        })
    }

    /// One attempt of a wait: whether the kubelet has renewed it since.
    pub async fn is_renewed(&self) -> Result<Result<(), String>> {
        let has_changed = renewal(self.api, &self.path).await? != self.renewed;
        Ok(has_changed
            .then_some(())
            .ok_or_else(|| "the kubelet has not come back".to_owned()))
    }
}

async fn renewal(api: &Api<'_>, path: &str) -> Result<Value> {
    Ok(api.find::<Value>(path).await?.unwrap_or_default()["spec"]["renewTime"].take())
}
