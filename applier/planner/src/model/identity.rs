//! Whether each address leads to the host that the inventory names, in the cluster that it names.
//!
//! Every command passes through here as it connects. A CA proves neither, since a site's clusters may share one.

use std::path::PathBuf;

use kbundle_bundles::Digest;
use kbundle_manifests::{
    Check,
    inventory::{Host, Inventory, Role},
};
use kbundle_protocol::{Entry, Membership};

use super::{
    data_dirs,
    host::ObservedHost,
    membership::{ca_of, same_ca},
    runtime::Runtime,
};
use crate::{kube::objects::KubeNode, problem::Problem};

/// What tells a cluster from others.
#[derive(Debug, Clone, Copy)]
pub struct ClusterIdentity<'a> {
    pub ca: &'a str,
    /// Unknown for a worker that has not been told yet.
    pub id: Option<Digest>,
}

impl<'a> ClusterIdentity<'a> {
    /// The cluster that a host is in. `None` for a host that is in no cluster.
    pub fn of(host: &'a ObservedHost) -> Option<Self> {
        let facts = &host.facts;
        let noted = facts
            .receipt
            .membership
            .as_ref()
            .and_then(|it| it.cluster_id);
        Some(Self {
            ca: ca_of(host)?,
            id: noted.or(facts.kubernetes.service_account_key),
        })
    }

    pub fn may_be(self, other: Self) -> bool {
        same_ca(self.ca, other.ca)
            && self
                .id
                .zip(other.id)
                .is_none_or(|(one, other)| one == other)
    }
}

/// The ID that the control planes share.
pub fn cluster_id(hosts: &[ObservedHost]) -> Option<Digest> {
    let control_planes = hosts
        .iter()
        .filter(|host| host.config.role == Role::ControlPlane);
    control_planes
        .filter_map(ClusterIdentity::of)
        .find_map(|it| it.id)
}

/// For each host, why it is not the one that the inventory means.
pub fn strangers(hosts: &[&ObservedHost], inventory: &Inventory) -> Vec<Option<Problem>> {
    // In another's cluster, the inventory's name is only the operator's label for it.
    let is_a_label = inventory.hosts.iter().any(|host| !host.managed);
    let name = inventory.cluster.name.as_ref().filter(|_| !is_a_label);
    let has_the_name = |host: &ObservedHost| {
        let joined = host.facts.receipt.membership.as_ref();
        joined
            .and_then(Membership::cluster_name)
            .zip(name)
            .is_none_or(|(own, name)| own == name.as_str())
    };
    let members = |role| {
        let of_role = hosts
            .iter()
            .filter(move |host| host.config.role == role && has_the_name(host));
        Vec::from_iter(of_role.filter_map(|host| ClusterIdentity::of(host)))
    };
    let control_planes = members(Role::ControlPlane);
    let shared_by = |one: &ClusterIdentity| {
        control_planes
            .iter()
            .filter(|other| one.may_be(**other))
            .count()
    };
    // Of equals, the first in the inventory.
    let most = control_planes.iter().copied().rev().max_by_key(shared_by);
    let reference = most.or_else(|| members(Role::Worker).first().copied());
    let check = |host: &&ObservedHost| {
        let is_elsewhere = ClusterIdentity::of(host)
            .zip(reference)
            .is_some_and(|(own, reference)| !own.may_be(reference));
        match is_elsewhere || !has_the_name(host) {
            true => Some(other_cluster(host)),
            false => host
                .settled_membership()
                .and_then(|it| other_node(&host.config, it)),
        }
        .map(|problem| problem.on(host.config.label()))
    };
    hosts.iter().map(check).collect()
}

fn other_cluster(host: &ObservedHost) -> Problem {
    let joined = host.facts.receipt.membership.as_ref();
    let which = joined
        .and_then(Membership::cluster_name)
        .map(|name| format!(" ({name})"))
        .unwrap_or_default();
    Problem::new(
        Check::OtherCluster,
        format!("it belongs to another cluster{which}"),
        "check its address, and `name` under [cluster], which cannot change; to reset it, use an inventory of its own cluster",
    )
}

/// A problem if a host has joined under another name or role than its entry has.
/// A node's name and role are in certificates and in etcd, so they stay.
pub fn other_node(config: &Host, joined: &Membership) -> Option<Problem> {
    let settled = &joined.node;
    let cause = match &config.name {
        Some(name) if name.as_str() != settled => {
            format!("the host at its address is in the cluster as {settled}, not {name}")
        }
        _ if (joined.entry == Entry::WorkerJoin) == (config.role == Role::ControlPlane) => {
            format!(
                "the host at its address is {settled}, which joined in another role than {}",
                config.role
            )
        }
        _ => return None,
    };
    let remedy = "check the addresses in the inventory; a node's name and role cannot change, so restore them there";
    Some(Problem::new(Check::FixedSetting, cause, remedy))
}

/// A problem for each host whose Node is another machine's.
/// For members that have no cluster's ID to show: the Node of their name must be this machine, or at its address.
pub fn unregistered(hosts: &[ObservedHost], nodes: &[KubeNode]) -> Vec<Problem> {
    let is_anothers = |host: &&ObservedHost| {
        let object = host
            .settled_membership()
            .and_then(|joined| nodes.iter().find(|it| it.name == joined.node));
        let has = |ip: &std::net::IpAddr| {
            host.facts
                .addresses
                .iter()
                .any(|own| own.address.addr() == *ip)
        };
        object.is_some_and(|object| {
            object.machine_id != host.facts.machine_id && !object.internal_ips.iter().any(has)
        })
    };
    let unnamed = hosts
        .iter()
        .filter(|host| ClusterIdentity::of(host).is_some_and(|it| it.id.is_none()));
    unnamed
        .filter(is_anothers)
        .map(|host| other_cluster(host).on(host.config.label()))
        .collect()
}

/// A problem for each of a member's `dirs` that the inventory moves.
/// A service would start on an empty directory, beside the pods that the old one still runs.
pub fn moved_directories(host: &ObservedHost) -> Vec<Problem> {
    let (listed, facts) = (&host.config, &host.facts);
    let in_use = facts.data_directories.clone();
    let directories = [
        (
            "containerd",
            in_use.containerd,
            Runtime::of(listed, facts).ok().map(|it| it.root),
        ),
        (
            "kubelet",
            in_use.kubelet,
            Some(data_dirs::kubelet_directory(listed)),
        ),
        (
            "store",
            in_use.store,
            Some(data_dirs::store_directory(listed)),
        ),
    ];
    let problem = |(key, in_use, wanted): (&str, Option<PathBuf>, Option<PathBuf>)| {
        let (in_use, wanted) = in_use
            .zip(wanted)
            .filter(|(in_use, wanted)| in_use != wanted)?;
        let cause = format!(
            "its dirs.{key} is {}, and the inventory moves it to {}",
            in_use.display(),
            wanted.display()
        );
        let remedy = format!(
            "set dirs.{key} = {:?} for it; to move it, first take the node out with `kbundle remove`",
            in_use.display().to_string()
        );
        Some(Problem::new(Check::FixedSetting, cause, remedy).on(listed.label()))
    };
    let is_member = host.settled_membership().is_some();
    directories
        .into_iter()
        .filter(|_| is_member)
        .filter_map(problem)
        .collect()
}
