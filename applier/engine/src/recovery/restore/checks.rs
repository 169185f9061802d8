//! What a restore needs of the hosts and the bundle, and how far an earlier one got.

use std::time::Duration;

use anyhow::Result;
use kbundle_bundles::{Bundle, Purpose};
use kbundle_manifests::inventory::{API_PORT, Inventory, Role};

use crate::{
    Problem, Stop, change,
    cluster::{self, SYSTEM_CONFIG_MAPS, UNFINISHED_RESTORE, objects::ConfigMap},
    observed::{Observed, node_name},
    places,
    recovery::{Backup, name_of},
    session::Session,
    site::RuntimeKind,
    supply::Supply,
    survey::Surveyed,
};

/// Those that a control plane holds until its pods have been ended.
const PORTS: [u16; 10] = [
    API_PORT, 2379, 2380, 2381, 10248, 10249, 10250, 10256, 10257, 10259,
];

/// The control planes that a restore may not take apart.
pub fn strangers(hosts: &[Observed], inventory: &Inventory, ca: &str) -> Vec<Problem> {
    let problem = |host: &Observed| {
        let own = cluster::ca_of(host);
        let problem = if own.is_some_and(|own| !cluster::same_ca(own, ca)) {
            Problem::new(
                "other-cluster",
                "it belongs to another cluster than the backup's",
                "check the backup and the inventory; to end that cluster, use `kbundle reset`",
            )
        } else if !host.host.managed
            || (host.facts.kubernetes.kubelet_kubeconfig && host.facts.receipt.membership.is_none())
        {
            Problem::new(
                "not-managed",
                "kbundle does not manage it, and a restore replaces every control plane",
                "turn it off and take it out of the inventory",
            )
        } else {
            return None;
        };
        Some(problem.on(name_of(host, inventory)))
    };
    hosts
        .iter()
        .filter(|host| host.host.role == Role::ControlPlane)
        .filter_map(problem)
        .collect()
}

pub async fn supply<'m>(
    backup: &Backup,
    media: Option<&'m Bundle>,
    session: &Session<'_>,
) -> Result<Supply<'m>, Stop> {
    let id = backup.saved.bundle;
    let supply = match media {
        Some(bundle) => Some(Supply::of(bundle)),
        None => Supply::stored(session.fleet, id).await?,
    };
    let remedy = format!("pass --bundle with the bundle that the cluster ran, {id}");
    let supply = supply
        .ok_or_else(|| Problem::new("bundle", "no host keeps the cluster's bundle", &remedy))?;
    let version = backup.saved.cluster_configuration["kubernetesVersion"]
        .as_str()
        .unwrap_or_default();
    if version != format!("v{}", supply.lock.kubernetes) {
        let cause = format!(
            "the backup is of Kubernetes {version}, and the bundle has v{}",
            supply.lock.kubernetes
        );
        return Err(Problem::new(
            "bundle",
            cause,
            format!("pass --bundle with a bundle of {version}"),
        )
        .into());
    }
    let etcd = backup.saved.cluster_configuration["etcd"]["local"]["imageTag"].as_str();
    if let Some(tag) =
        etcd.filter(|&tag| Some(tag) != change::bundled_tag(&supply.lock, Purpose::Etcd))
    {
        let remedy = format!(
            "pass --bundle with a bundle of {version} that has etcd = \"{tag}\" under [kubernetes]"
        );
        return Err(Problem::new(
            "bundle",
            format!("the backup's cluster ran etcd {tag}, which the bundle lacks"),
            remedy,
        )
        .into());
    }
    Ok(supply)
}

/// The hosts as they will be when the control planes have left their former cluster.
pub fn once_set_aside(hosts: &[Observed], inventory: &Inventory) -> Vec<Observed> {
    let mut hosts = hosts.to_vec();
    for host in hosts.iter_mut().filter(|host| has_former_life(host)) {
        // It keeps its name, whatever its hostname has become.
        host.host.name = node_name(host, inventory);
        let facts = &mut host.facts;
        facts.receipt.membership = None;
        facts.kubernetes = Default::default();
        facts.listening_ports.retain(|port| !PORTS.contains(port));
        let etcd = places::etcd_directory(&inventory.cluster);
        facts
            .directories
            .iter_mut()
            .filter(|it| it.path == etcd)
            .for_each(|it| it.has_content = false);
    }
    hosts
}

pub fn has_former_life(host: &Observed) -> bool {
    host.host.role == Role::ControlPlane && host.facts.receipt.membership.is_some()
}

/// Whether the cluster that serves now is this backup, restored by a run that did not finish.
pub async fn was_begun(backup: &Backup, session: &Session<'_>) -> Result<bool> {
    let is_down = async || session.api.wait_until_ready(Duration::ZERO).await.is_err();
    if is_down().await {
        return Ok(false);
    }
    let mark = session
        .api
        .find::<ConfigMap>(&format!("{SYSTEM_CONFIG_MAPS}/{UNFINISHED_RESTORE}"))
        .await;
    // An API server calls itself ready for some seconds after etcd has lost its quorum.
    if mark.is_err() && is_down().await {
        return Ok(false);
    }
    Ok(mark?
        .is_some_and(|mark| mark.data.get("snapshot") == Some(&backup.snapshot.digest.to_string())))
}

pub fn shortcoming(control_planes: &[Surveyed]) -> Option<Problem> {
    let first = control_planes
        .first()
        .filter(|host| host.node.runtime.kind == RuntimeKind::Named);
    first.map(|host| {
        let cause = "the first control plane runs etcd's tools through containerd, and this one has another runtime";
        Problem::new("runtime", cause, "list one with containerd first").on(&host.node.name)
    })
}
