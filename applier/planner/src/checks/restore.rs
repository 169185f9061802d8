//! What a restore needs of the hosts and of the bundle.

use kbundle_bundles::{Lock, Purpose};
use kbundle_manifests::{
    Check,
    inventory::{Inventory, Role},
};
use serde_json::Value;

use crate::{
    Problem,
    diff::{NodeDiff, change},
    model::{ObservedHost, RuntimeKind, identity::ClusterIdentity},
};

/// The hosts that a restore may not touch.
pub fn foreign_hosts(
    hosts: &[ObservedHost],
    inventory: &Inventory,
    backup: ClusterIdentity,
) -> Vec<Problem> {
    let problem = |host: &ObservedHost| {
        let problem = if ClusterIdentity::of(host).is_some_and(|own| !own.may_be(backup)) {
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

/// The workers whose bundle nobody knows.
pub fn unknown_bundles(hosts: &[ObservedHost], inventory: &Inventory) -> Vec<Problem> {
    let is_unknown = |host: &&ObservedHost| {
        let receipt = &host.facts.receipt;
        host.selected
            && !host.is_control_plane()
            && receipt.membership.is_some()
            && receipt.bundle.is_none()
    };
    let unknown = |host: &ObservedHost| {
        let remedy = "leave it out with --exclude, and afterwards run `kbundle apply`";
        Problem::new(
            Check::Bundle,
            "its receipt was lost, and nothing shows which bundle it runs",
            remedy,
        )
        .on(host.name(inventory))
    };
    hosts.iter().filter(is_unknown).map(unknown).collect()
}

/// Whether the bundle can run the cluster whose kubeadm configuration was `saved`.
pub fn check_bundle(saved: &Value, lock: &Lock) -> Result<(), Problem> {
    let version = saved["kubernetesVersion"].as_str().unwrap_or_default();
    if version != format!("v{}", lock.kubernetes) {
        let cause = format!(
            "the backup is of Kubernetes {version}, and the bundle has v{}",
            lock.kubernetes
        );
        return Err(Problem::new(
            Check::Bundle,
            cause,
            format!("pass --bundle with a bundle of {version}"),
        ));
    }
    let etcd = saved["etcd"]["local"]["imageTag"].as_str();
    if let Some(tag) = etcd.filter(|&tag| Some(tag) != change::bundled_tag(lock, Purpose::Etcd)) {
        let remedy = format!(
            "pass --bundle with a bundle of {version} that has etcd = \"{tag}\" under [kubernetes]"
        );
        return Err(Problem::new(
            Check::Bundle,
            format!("the backup's cluster ran etcd {tag}, which the bundle lacks"),
            remedy,
        ));
    }
    Ok(())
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
