//! What `adopt` is to record of a cluster that kubeadm or sealos built, and what it cannot take.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use kbundle_bundles::Lock;
use kbundle_manifests::{
    Check,
    inventory::{Endpoint, Inventory, PodNetwork},
};
use kbundle_protocol::{AdoptedConfig, Entry, Facts, Membership, Stage, paths};
use semver::Version;

use crate::{
    diff::change,
    kube::{ClusterState, Record},
    model::{self, Adoption, ObservedHost, Settings, data_dirs, membership},
    problem::Problem,
    render::{kubeadm, pod_network},
};

pub const SEALOS_POD: &str = "/etc/kubernetes/manifests/kube-sealos-lvscare.yaml";
/// Those that kbundle's unit sets, or that newer kubelets reject.
const OWN_FLAGS: [&str; 8] = [
    "--bootstrap-kubeconfig",
    "--config",
    "--config-dir",
    "--hostname-override",
    "--kubeconfig",
    "--node-ip",
    "--pod-infra-container-image",
    "--root-dir",
];

/// The adoption, and its blockers.
pub fn examine(
    lock: &Lock,
    inventory: &Inventory,
    hosts: &[ObservedHost],
    cluster: &ClusterState,
    sealos_vip: Option<IpAddr>,
) -> (Adoption, Vec<Problem>) {
    let mut problems = refusals(lock, inventory, cluster);
    let settings = Settings::new(
        inventory,
        hosts,
        Some(cluster),
        cluster.record.as_ref(),
        &mut Vec::new(),
    );
    let is_new = |host: &&ObservedHost| {
        let is_in = membership::ca_of(host).is_some_and(|ca| membership::same_ca(ca, &cluster.ca));
        host.selected && is_in && host.facts.receipt.membership.is_none()
    };
    let mut memberships = BTreeMap::new();
    for host in hosts.iter().filter(is_new) {
        match membership(lock, host, cluster, &settings.name) {
            Ok(membership) => _ = memberships.insert(host.id, membership),
            Err(problem) => problems.push(problem.on(host.config.label())),
        }
    }
    let network = match cluster.nodes.iter().any(pod_network::is_on) {
        true => PodNetwork::Default,
        false => PodNetwork::None,
    };
    let record = cluster.record.is_none().then(|| Record {
        vip: vip(inventory, &settings.endpoint, sealos_vip),
        pod_network: inventory.cluster.pod_network.unwrap_or(network),
        adopted: true,
        addons: change::addons(lock),
        ..settings.record
    });
    (
        Adoption {
            memberships,
            record,
        },
        problems,
    )
}

/// The VIP to record, if any. It takes an endpoint that is a name, which each host can resolve in its own way.
fn vip(inventory: &Inventory, endpoint: &Endpoint, sealos: Option<IpAddr>) -> Option<IpAddr> {
    let is_name = endpoint.host.parse::<IpAddr>().is_err() && inventory.cluster.endpoint.is_none();
    sealos
        .or(inventory.cluster.vip)
        .or(model::default_vip(endpoint))
        .filter(|_| is_name)
}

fn refusals(lock: &Lock, inventory: &Inventory, cluster: &ClusterState) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut unless = |holds: bool, cause: &str, remedy: &str| {
        problems.extend((!holds).then(|| Problem::new(Check::Adopt, cause, remedy)))
    };
    unless(
        cluster.etcd.is_some(),
        "the cluster's etcd is external, so kbundle could not upgrade it, back it up or restore it",
        "keep its nodes with managed = false: kbundle can still join others",
    );
    unless(
        cluster.config["apiVersion"] == kubeadm::API_VERSION,
        "the cluster's configuration is older than kubeadm 1.31's",
        "upgrade it to 1.31 with kubeadm first",
    );
    let version = cluster.config["kubernetesVersion"]
        .as_str()
        .unwrap_or_default();
    let is_even = cluster
        .versions_of(change::API_SERVER)
        .iter()
        .all(|(_, version)| *version == lock.kubernetes);
    unless(
        cluster.version().as_ref() == Some(&lock.kubernetes) && is_even,
        &format!(
            "adopting changes no version, and not all of the cluster ({version}) runs the bundle's v{}",
            lock.kubernetes
        ),
        "adopt with a bundle of the version that all control planes run, then upgrade with `kbundle apply`",
    );
    unless(
        inventory.cluster.profile.is_none() || cluster.record.is_some(),
        "a profile is given to a cluster as it is created",
        "take `profile` out of the inventory: the cluster keeps the hardening that it has",
    );
    problems
}

fn membership(
    lock: &Lock,
    host: &ObservedHost,
    cluster: &ClusterState,
    name: &str,
) -> Result<Membership, Problem> {
    let facts = &host.facts;
    let refuse = |cause: &str, remedy: &str| Problem::new(Check::Adopt, cause, remedy);
    let has = |ip: &IpAddr| facts.addresses.iter().any(|own| own.address.addr() == *ip);
    let object = cluster
        .nodes
        .iter()
        .find(|object| object.internal_ips.iter().any(has));
    let object = object.ok_or_else(|| {
        refuse(
            "the cluster has no Node at any of its addresses",
            "see `kubectl get nodes -o wide`",
        )
    })?;
    if object.kubelet_version().as_ref() != Some(&lock.kubernetes) {
        let cause = format!(
            "its kubelet is {}, and the bundle's v{}",
            object.kubelet, lock.kubernetes
        );
        return Err(refuse(
            &cause,
            "finish its upgrade first, as adopting drains nothing",
        ));
    }
    let Some((_, arguments)) = facts.kubernetes.kubelet_command.split_first() else {
        return Err(refuse(
            "its kubelet does not run, so its flags cannot be read",
            "start it",
        ));
    };
    let running = flags(arguments.iter().map(String::as_str));
    let value = |name: &str| {
        running
            .iter()
            .rev()
            .find_map(|flag| flag.strip_prefix(name)?.strip_prefix('='))
    };
    let directory = value("--root-dir").unwrap_or(paths::KUBELET);
    if data_dirs::kubelet_directory(&host.config) != std::path::Path::new(directory) {
        return Err(refuse(
            &format!("its kubelet keeps its data in {directory}"),
            &format!("set dirs.kubelet = \"{directory}\" for it"),
        ));
    } else if value("--config") != Some(paths::KUBEADM_KUBELET_CONFIG)
        || value("--config-dir").is_some()
    {
        let cause =
            "its kubelet has other configuration than kubeadm's /var/lib/kubelet/config.yaml";
        return Err(refuse(
            cause,
            "move those settings to merge.kubelet in the inventory, and start it on kubeadm's file alone",
        ));
    }
    // kubeadm goes on keeping its own flags in its file.
    let kubeadms: Vec<_> = facts
        .kubernetes
        .kubeadm_flags
        .split(['"', ' ', '\n'])
        .collect();
    let is_kept = |flag: &&String| {
        !kubeadms.contains(&flag.as_str())
            && !flag
                .split('=')
                .next()
                .is_some_and(|name| OWN_FLAGS.contains(&name))
    };
    Ok(Membership {
        cluster: name.to_owned(),
        cluster_id: None,
        node: object.name.clone(),
        entry: if facts.kubernetes.api_server.is_some() {
            Entry::ControlPlaneJoin
        } else {
            Entry::WorkerJoin
        },
        stage: Stage::Done,
        adopted: Some(AdoptedConfig {
            containerd_config: can_replace_containerd(lock, facts),
            kubelet_flags: running.iter().filter(is_kept).cloned().collect(),
        }),
    })
}

fn can_replace_containerd(lock: &Lock, facts: &Facts) -> bool {
    let bundled = lock
        .binaries
        .iter()
        .find(|binary| binary.name == "containerd");
    let own = facts
        .other_containerd
        .as_ref()
        .filter(|other| other.running && !other.entangled)
        .and_then(model::containerd_version);
    own.zip(bundled)
        .is_some_and(|(own, bundled)| may_follow(&own, &bundled.version))
}

/// An older containerd may not read the data, and with pods running it supports only the step to the next minor.
fn may_follow(own: &Version, bundled: &Version) -> bool {
    own <= bundled && own.major == bundled.major && bundled.minor <= own.minor + 1
}

/// Each as `--name` or `--name=value`, however it was written.
pub fn flags<'a>(words: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut flags: Vec<String> = Vec::new();
    for word in words {
        match flags.last_mut() {
            Some(flag)
                if flag.starts_with('-') && !flag.contains('=') && !word.starts_with('-') =>
            {
                *flag += &format!("={word}")
            }
            _ => flags.push(word.to_owned()),
        }
    }
    flags
}

#[test]
fn an_adopted_containerd_skips_no_minor() {
    let bundled = Version::new(2, 3, 1);
    let followed = ["1.7.28", "2.1.5", "2.2.0", "2.3.0", "2.3.1", "2.3.2"]
        .into_iter()
        .filter(|own| may_follow(&own.parse().unwrap(), &bundled));
    assert_eq!(Vec::from_iter(followed), ["2.2.0", "2.3.0", "2.3.1"]);
}
