//! Tells whether a kubelet has come back.

use anyhow::Result;
use k8s_openapi::{api::coordination::v1, apimachinery::pkg::apis::meta::v1::MicroTime};

use super::{
    api::Api,
    path::{self, ApiPath},
};

/// A kubelet's lease as it was at one moment. A kubelet that has died stays Ready for a while, but renews no lease.
pub struct Lease<'a> {
    api: &'a Api<'a>,
    path: ApiPath,
    /// `None` for a node that has only just joined.
    renewed: Option<MicroTime>,
}

impl<'a> Lease<'a> {
    pub async fn read(api: &'a Api<'a>, node: &str) -> Result<Self> {
        let path = path::within::<v1::Lease>("kube-node-lease").named(node);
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

async fn renewal(api: &Api<'_>, path: &ApiPath) -> Result<Option<MicroTime>> {
    Ok(api
        .find::<v1::Lease>(path)
        .await?
        .and_then(|lease| lease.spec?.renew_time))
}
