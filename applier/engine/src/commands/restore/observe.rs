//! Finds a restore's bundle, and how far an earlier restore got.

use std::time::Duration;

use anyhow::Result;
use kbundle_bundles::Bundle;
use kbundle_manifests::Check;
use kbundle_planner::{Problem, checks::restore};

use crate::{
    backup::Backup,
    bundle_source::BundleSource,
    kube::{self, UNFINISHED_RESTORE},
    operator::Error,
    session::Session,
};

pub async fn source<'m>(
    backup: &Backup,
    media: Option<&'m Bundle>,
    session: &Session<'_>,
) -> Result<BundleSource<'m>, Error> {
    let id = backup.saved.bundle;
    let source = match media {
        Some(bundle) => Some(BundleSource::of(bundle)),
        None => BundleSource::stored(session.fleet, id).await?,
    };
    let remedy = format!("pass --bundle with the bundle that the cluster ran, {id}");
    let source = source.ok_or_else(|| {
        Problem::new(Check::Bundle, "no host keeps the cluster's bundle", &remedy)
    })?;
    restore::check_bundle(&backup.saved.cluster_configuration, &source.lock)?;
    Ok(source)
}

/// Whether the cluster that serves now is this backup, restored by a run that did not finish.
pub async fn was_begun(backup: &Backup, session: &Session<'_>) -> Result<bool> {
    let is_down = async || session.api.wait_until_ready(Duration::ZERO).await.is_err();
    if is_down().await {
        return Ok(false);
    }
    let mark = kube::entry(
        &session.api,
        &kube::config_map(UNFINISHED_RESTORE),
        "snapshot",
    )
    .await;
    // An API server calls itself ready for some seconds after etcd has lost its quorum.
    if mark.is_err() && is_down().await {
        return Ok(false);
    }
    Ok(mark? == Some(backup.snapshot.digest.to_string()))
}
