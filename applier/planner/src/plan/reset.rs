//! The plan of `reset`.

use std::path::PathBuf;

use kbundle_manifests::{
    Check,
    inventory::{Inventory, Role},
};
use kbundle_protocol::{Entry, Origin, paths};

use super::graph::{Limit, Plan, Work};
use crate::{
    diff::change::API_SERVER,
    kube::etcd::{Member, Remainder, Voter},
    model::{HostId, ObservedHost, data_dirs, data_dirs_of, membership},
    problem::Problem,
};

/// What cleaning a host deletes, for the summary of a plan.
pub const ERASED: &str =
    "all of Kubernetes and kbundle, with their data and the backups in the store";

pub struct Task {
    pub host: HostId,
    pub name: String,
}

impl Work for Task {
    fn host(&self) -> Option<String> {
        Some(self.name.clone())
    }

    fn limit(&self) -> Option<Limit> {
        Some(Limit::Batch)
    }
}

/// `voters` are etcd's, if the cluster serves.
pub fn plan(hosts: &[ObservedHost], inventory: &Inventory, voters: &[Voter]) -> Plan<Task> {
    let mut plan = Plan::default();
    for host in hosts.iter().filter(|host| host.selected) {
        let name = host.name(inventory);
        let id = plan.add(
            Task {
                host: host.id,
                name,
            },
            [],
        );
        let step = &mut plan.steps[id];
        step.disruptive = true;
        step.details = erasures(host, inventory);
        step.deletes
            .extend((!step.details.is_empty()).then(|| ERASED.to_owned()));
    }
    let goes_on = voters
        .iter()
        .any(|voter| voter.healthy && !is_reset(&voter.member, hosts));
    if goes_on
        && hosts
            .iter()
            .any(|host| host.selected && membership::ca_of(host).is_some())
    {
        let warning = "the cluster goes on, and is not told: `kbundle remove` takes these nodes out of it, and `kbundle apply` joins them again";
        plan.warnings.push(warning.to_owned());
    }
    plan
}

/// The cluster's name, and a problem for each selected host that kbundle did not bring into it.
pub fn identify(hosts: &[ObservedHost], inventory: &Inventory) -> (String, Vec<Problem>) {
    let control_planes = hosts
        .iter()
        .filter(|host| host.config.role == Role::ControlPlane);
    let joined = membership::cluster_name(control_planes.chain(hosts));
    let listed = inventory.cluster.name.as_ref().map(|name| name.as_str());
    let name = listed
        .or(joined)
        .unwrap_or(kbundle_protocol::DEFAULT_CLUSTER_NAME);
    let is_anothers = |host: &&ObservedHost| {
        host.selected
            && host.facts.receipt.membership.is_none()
            && host.facts.kubernetes.kubelet_kubeconfig
    };
    let problem = |host: &ObservedHost| {
        let remedy = "leave it out with --exclude, or set managed = false for it";
        Problem::new(
            Check::NotManaged,
            "it is in a cluster, and kbundle did not put it there",
            remedy,
        )
        .on(host.name(inventory))
    };
    (
        name.to_owned(),
        hosts.iter().filter(is_anothers).map(problem).collect(),
    )
}

fn is_reset(member: &Member, hosts: &[ObservedHost]) -> bool {
    let mut addresses = hosts
        .iter()
        .filter(|host| host.selected)
        .flat_map(|host| &host.facts.addresses);
    addresses.any(|own| member.is_at(own.address.addr()))
}

/// A problem if the reset would cost etcd its quorum.
/// A reset takes no member out of etcd, so those that stay need a majority of all. Ending the whole cluster is no harm.
pub fn harm(
    hosts: &[ObservedHost],
    voters: Option<&[Voter]>,
    others_may_vote: bool,
) -> Option<Problem> {
    let cause = match voters {
        Some(voters) => {
            let rest = Remainder::of(voters, |member| is_reset(member, hosts));
            let healthy = rest.healthy();
            let ends_all = healthy == 0 && (rest.size() == 0 || !others_may_vote);
            if rest.is_whole() || ends_all || rest.survives_a_stop() {
return None;
            }
            format!("etcd would lose its quorum: {healthy} of its {} members would be healthy", voters.len())
        }
        None if others_may_vote && hosts.iter().any(|host| host.selected && host.facts.kubernetes.api_server.is_some()) => {
            "the cluster does not answer, and the other control planes may need these to regain their quorum".to_owned()
        }
        None => return None,
    };
    let remedy = "take control planes out of a cluster with `kbundle remove`; to end the cluster, reset all of them";
    Some(Problem::new(Check::Quorum, cause, remedy))
}

/// What cleaning a host deletes, for a plan.
pub fn erasures(host: &ObservedHost, inventory: &Inventory) -> Vec<String> {
    let (facts, dirs) = (&host.facts, data_dirs_of(host, inventory));
    let mut lines = Vec::new();
    let was_control_plane = facts
        .receipt
        .membership
        .as_ref()
        .is_some_and(|it| it.entry != Entry::WorkerJoin);
    if was_control_plane || facts.etcd.is_some() || facts.kubernetes.api_server.is_some() {
        lines.push("deletes its copy of etcd's data and of the cluster's keys".to_owned());
    }
    let api_server = facts.kubernetes.components.get(API_SERVER);
    if api_server
        .and_then(|it| it.flag("audit-log-path"))
        .is_some_and(|it| it.starts_with(paths::AUDIT_LOGS))
    {
        lines.push(format!("deletes its audit logs in {}", paths::AUDIT_LOGS));
    }
    let is_created = |path: &&PathBuf| facts.receipt.paths.get(*path) == Some(&Origin::Created);
    let files = facts.receipt.files.iter().filter(is_created);
    lines.extend(files.map(|path| format!("deletes {}, which came with a bundle", path.display())));
    if facts.receipt.membership.is_some() {
        lines.push("deletes what network add-ons have put in /etc/cni/net.d".to_owned());
        lines.push(format!(
            "deletes its pods, with their logs and their emptyDir data in {}",
            dirs.kubelet.join("pods").display()
        ));
        lines.push(format!(
            "deletes the kubelet's state beside that, such as {}",
            dirs.kubelet.join("plugins").display()
        ));
    }
    if let Some(root) = &facts.data_directories.containerd {
        lines.push(format!(
            "deletes containerd's images and containers in {}",
            root.display()
        ));
    }
    if !facts.bundles.is_empty() {
        let store = data_dirs::store_directory(&host.config).join(paths::STORE);
        lines.push(format!(
            "deletes the programs in {}, and the bundles, the automatic backups and the copies from before restores in {}",
            paths::PROGRAMS,
            store.display()
        ));
    }
    lines
}
