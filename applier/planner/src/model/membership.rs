//! Which cluster a host is in, going by its own files.

use kbundle_manifests::{Check, inventory::Role};
use kbundle_protocol::{Entry, Stage, Unfinished};

use super::host::{HostId, ObservedHost};
use crate::problem::Problem;

/// Whether kubeadm's files on a host are only those of a start that kbundle made and did not finish.
/// A receipt alone does not show that: someone may have gone on by hand.
pub fn has_only_started(host: &ObservedHost) -> bool {
    let files = &host.facts.kubernetes;
    let started = host
        .facts
        .receipt
        .membership
        .as_ref()
        .filter(|it| it.stage == Stage::Started);
    started.is_some_and(|it| {
        !files.kubelet_config || (it.entry == Entry::WorkerJoin && files.api_server.is_none())
    })
}

/// The CA of the cluster that a host is in, or is far enough into that it must go on.
pub fn ca_of(host: &ObservedHost) -> Option<&str> {
    host.facts
        .kubernetes
        .ca
        .as_deref()
        .filter(|_| !has_only_started(host))
}

/// Compares the first certificates: kubeadm gives joining nodes an intermediate CA without its chain.
pub fn same_ca(one: &str, other: &str) -> bool {
    let first = |pem: &str| {
        let body = pem.split("-----").nth(2).unwrap_or(pem);
        body.split_whitespace().collect::<String>()
    };
    first(one) == first(other)
}

/// The control planes that can speak for the cluster.
pub fn endpoints(hosts: &[ObservedHost]) -> Vec<HostId> {
    let speaks = |host: &ObservedHost| {
        host.is_control_plane()
            && host.has_joined()
            && ca_of(host).is_some()
            && host.facts.kubernetes.api_server.is_some()
    };
    hosts
        .iter()
        .filter(|host| speaks(host))
        .map(|host| host.id)
        .collect()
}

/// Why there is no cluster, if a restore was cut off before the first control plane served again.
pub fn unfinished_restore(hosts: &[ObservedHost]) -> Option<Problem> {
    let is_waiting = |host: &&ObservedHost| {
        host.config.role == Role::ControlPlane
            && host.facts.receipt.unfinished.contains(&Unfinished::Rejoin)
    };
    let remedy = "run `kbundle restore` again, which resumes; to give the cluster's data up instead, run `kbundle reset`";
    let problem = Problem::new(
        Check::Unfinished,
        "a restore is unfinished, and no control plane serves",
        remedy,
    );
    Some(problem.on(hosts.iter().find(is_waiting)?.config.label()))
}

/// The problem for a command that needs a cluster, and finds none.
pub fn absence(hosts: &[ObservedHost]) -> Problem {
    let cause = "no control plane that answered is in a cluster";
    unfinished_restore(hosts)
        .unwrap_or_else(|| Problem::new(Check::NoCluster, cause, "create one with `kbundle apply`"))
}

/// What is wrong if a control plane that has joined has no etcd data on its disk.
pub fn lost_data(host: &ObservedHost) -> Option<Problem> {
    host.facts
        .receipt
        .membership
        .as_ref()
        .filter(|it| it.stage == kbundle_protocol::Stage::Done)?;
    let data = host
        .facts
        .etcd
        .as_ref()
        .filter(|data| data.database_bytes.is_none())?;
    let problem = match &data.directory {
        Some(directory) => Problem::new(
            Check::EtcdData,
            format!(
                "etcd's data is missing from {}, so its kubelet is held back",
                directory.display()
            ),
            "mount it, and run `systemctl start kubelet` there; if it is lost, replace this control plane with `kbundle remove` and `kbundle apply`, or run `kbundle restore`",
        ),
        None => Problem::new(
            Check::EtcdData,
            "etcd keeps its data inside its container, where a restart loses it",
            "run `kbundle backup` now, take etcd's data-dir flag out of the inventory, and run `kbundle restore`",
        ),
    };
    Some(problem.on(host.config.label()))
}

/// The cluster's name, by the first of these hosts that knows it.
pub fn cluster_name<'a>(hosts: impl IntoIterator<Item = &'a ObservedHost>) -> Option<&'a str> {
    hosts
        .into_iter()
        .find_map(|host| host.facts.receipt.membership.as_ref()?.cluster_name())
}

/// What is wrong if a member is not at the address that its files have.
pub fn changed_address(host: &ObservedHost) -> Option<Problem> {
    let (cause, remedy) = match host.former_ips().first() {
        Some(ip) if host.has_address(*ip) => (
            format!("it is in the cluster at {ip}, and its node-ip is another"),
            "to move it, run `kbundle readdress`; otherwise correct node-ip",
        ),
        Some(ip) => (
            format!("it is in the cluster at {ip}, which is no longer its address"),
            "if it has a new one, run `kbundle readdress`; otherwise bring that interface up",
        ),
        None if host.is_moving() => (
            "its move to another address is unfinished".to_owned(),
            "run `kbundle readdress` again, which resumes",
        ),
        None => return None,
    };
    Some(Problem::new(Check::Address, cause, remedy))
}
