//! What a restore needs of the hosts and the bundle, and how far an earlier one got.

use std::time::Duration;

use anyhow::Result;
use kbundle_bundles::{Bundle, Purpose};
use kbundle_manifests::{
    Check,
    inventory::{Inventory, Role},
};
use kbundle_planner::{
    Problem,
    diff::{NodeDiff, change},
    model::{ObservedHost, RuntimeKind, identity::ClusterIdentity},
};

use crate::{
    backup::Backup,
    bundle_source::BundleSource,
    kube::{self, UNFINISHED_RESTORE},
    operator::Error,
    session::Session,
};

/// The hosts that a restore may not touch.
pub fn strangers(hosts: &[ObservedHost], inventory: &Inventory, backup: &Backup) -> Vec<Problem> {
    let problem = |host: &ObservedHost| {
        let problem = if ClusterIdentity::of(host).is_some_and(|own| !own.may_be(backup.identity()))
        {
            Problem::new(
                Check::OtherCluster,
                "it belongs to another cluster than the backup's",
                "check the backup and the inventory; to end that cluster, use `kbundle reset`",
            )
        } else if host.config.role == Role::Worker {
            return None;
        } else if !host.config.managed
            || (host.facts.kubernetes.kubelet_kubeconfig && host.facts.receipt.membership.is_none())
        {
            Problem::new(
                Check::NotManaged,
                "kbundle does not manage it, and a restore replaces every control plane",
                "turn it off and take it out of the inventory",
            )
        } else {
            return None;
        };
        Some(problem.on(host.name(inventory)))
    };
    hosts.iter().filter_map(problem).collect()
}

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
    let version = backup.saved.cluster_configuration["kubernetesVersion"]
        .as_str()
        .unwrap_or_default();
    if version != format!("v{}", source.lock.kubernetes) {
        let cause = format!(
            "the backup is of Kubernetes {version}, and the bundle has v{}",
            source.lock.kubernetes
        );
        return Err(Problem::new(
            Check::Bundle,
            cause,
            format!("pass --bundle with a bundle of {version}"),
        )
        .into());
    }
    let etcd = backup.saved.cluster_configuration["etcd"]["local"]["imageTag"].as_str();
    if let Some(tag) =
        etcd.filter(|&tag| Some(tag) != change::bundled_tag(&source.lock, Purpose::Etcd))
    {
        let remedy = format!(
            "pass --bundle with a bundle of {version} that has etcd = \"{tag}\" under [kubernetes]"
        );
        return Err(Problem::new(
            Check::Bundle,
            format!("the backup's cluster ran etcd {tag}, which the bundle lacks"),
            remedy,
        )
        .into());
    }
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

pub fn check_runtime(control_planes: &[NodeDiff]) -> Option<Problem> {
    let first = control_planes
        .first()
        .filter(|diff| diff.node.runtime.kind == RuntimeKind::Named);
    first.map(|diff| {
        let cause = "the first control plane runs etcd's tools through containerd, and this one has another runtime";
        Problem::new(Check::Runtime, cause, "list one with containerd first").on(&diff.node.name)
    })
}
