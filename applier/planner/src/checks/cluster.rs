//! Whether the hosts fit each other, the cluster and the bundle.

use std::collections::BTreeMap;

use kbundle_bundles::Purpose;
use kbundle_manifests::Check;

use crate::{
    diff::{NodeDiff, change::API_SERVER},
    kube::etcd::RELIEVE,
    model::{DesiredState, JoinState, Node, ObservedHost, membership},
    plan::apply::raises_quota,
    problem::Problem,
    render::{artifacts, labels_and_taints, registry},
};

/// kubeadm dates certificates back by five minutes, but etcd and leases suffer long before that.
const CLOCK_SECONDS: f64 = 30.0;

pub fn check(desired: &DesiredState) -> Vec<Problem> {
    let mut problems = Vec::new();
    let fresh_id = "on all but one, run `rm /etc/machine-id && systemd-machine-id-setup`";
    problems.extend(duplicates(
        desired,
        Check::NodeName,
        "name",
        |node| node.name.to_string(),
        "give each a `name`",
    ));
    problems.extend(duplicates(
        desired,
        Check::NodeIp,
        "address",
        |node| node.ip().to_string(),
        "list each host once, with its own node-ip",
    ));
    problems.extend(duplicates(
        desired,
        Check::MachineId,
        "machine ID",
        |node| node.facts().machine_id.clone(),
        fresh_id,
    ));
    problems.extend(clocks(desired));

    problems
}

fn duplicates(
    desired: &DesiredState,
    check: Check,
    what: &str,
    key: impl Fn(&Node) -> String,
    remedy: &str,
) -> Vec<Problem> {
    let mut groups: BTreeMap<String, Vec<&Node>> = BTreeMap::new();
    desired
        .nodes
        .iter()
        .for_each(|node| groups.entry(key(node)).or_default().push(node));
    let clashes = groups.into_iter().filter(|(key, nodes)| {
        !key.is_empty()
            && nodes.len() > 1
            && nodes
                .iter()
                .any(|node| node.selected && node.join_state != JoinState::Member)
    });
    let problem = |(key, nodes): (String, Vec<&Node>)| {
        let problem = Problem::new(check, format!("they share the {what} {key}"), remedy);
        // Hosts with one name can only be told apart by their addresses.
        nodes.iter().fold(problem, |problem, node| {
            if check == Check::NodeName {
                problem.on(node.config().label())
            } else {
                problem.on(&node.name)
            }
        })
    };
    clashes.map(problem).collect()
}

/// A problem for each host whose clock differs from a control plane's, which dates the certificates.
fn clocks(desired: &DesiredState) -> Vec<Problem> {
    let member = desired
        .nodes
        .iter()
        .find(|node| node.is_control_plane() && node.join_state == JoinState::Member);
    let Some(reference) = member.or(desired.init_node()) else {
        return Vec::new();
    };
    let skew = |node: &Node| {
        let (ahead, behind) = (
            node.host.clock.0 - reference.host.clock.1,
            reference.host.clock.0 - node.host.clock.1,
        );
        let (seconds, way) = if ahead > behind {
            (ahead, "ahead of")
        } else {
            (behind, "behind")
        };
        let cause = format!(
            "its clock is {seconds:.0} seconds {way} {}'s",
            reference.name
        );
        (seconds > CLOCK_SECONDS).then(|| {
            Problem::new(
                Check::Clock,
                cause,
                "set the clocks, and keep them in step with NTP",
            )
            .on(&node.name)
        })
    };
    desired.joining().filter_map(skew).collect()
}

pub fn check_node(desired: &DesiredState, diff: &NodeDiff) -> Vec<Problem> {
    let node = diff.node;
    let mut problems = Vec::new();
    let Some(cluster) = desired.cluster else {
        return problems;
    };
    if node.join_state == JoinState::Member {
        if node.object.is_none() {
            let remedy = "run `systemctl restart kubelet` on it to register it again; if it was removed, or left out of a restore, run `kbundle remove` for it";
            problems.push(Problem::new(
                Check::NodeDeleted,
                "it has joined, but the cluster has no Node of its name",
                remedy,
            ));
        }
        if node.is_control_plane() && cluster.etcd.is_some() && !desired.is_in_etcd(node) {
            let remedy = format!(
                "finish taking it out with `kbundle remove {}`; `kbundle apply` then joins it again",
                node.name
            );
            problems.push(Problem::new(
                Check::EtcdMember,
                "it is a control plane, and has been taken out of etcd",
                remedy,
            ));
        }
        problems.extend(node.object.and_then(labels_and_taints::too_new));
        return problems;
    }

    // A Node of this name at this very address is the host's former self, and is replaced.
    for other in &cluster.nodes {
        let (name, ips) = (&other.name, &other.internal_ips);
        if !ips.is_empty() && (name == node.name.as_str()) != ips.contains(&node.ip()) {
            let remedy = format!(
                "give this host another name or address, or run `kbundle remove {name}` if that node is gone"
            );
            problems.push(Problem::new(
                Check::NodeName,
                format!("the cluster already has a node {name} at {}", ips[0]),
                remedy,
            ));
        }
    }
    if node.is_control_plane()
        && cluster.config["controlPlaneEndpoint"]
            .as_str()
            .is_none_or(str::is_empty)
    {
        let remedy = "kubeadm joins no control plane to such a cluster: join this host as a worker, or give the cluster an endpoint first";
        problems.push(Problem::new(
            Check::Endpoint,
            "the cluster was created without a controlPlaneEndpoint",
            remedy,
        ));
    }
    if !diff.findings.missing_paths.is_empty() {
        let paths: Vec<_> = diff
            .findings
            .missing_paths
            .iter()
            .map(|path| path.to_string_lossy())
            .collect();
        let cause = format!(
            "it lacks what the cluster's control planes mount: {}",
            paths.join(", ")
        );
        problems.push(Problem::new(
            Check::MountedFiles,
            cause,
            "copy that to it from one of them",
        ));
    }
    let version = cluster.config["kubernetesVersion"]
        .as_str()
        .unwrap_or_default();
    if version.trim_start_matches('v') != desired.lock.kubernetes.to_string() {
        let cause = format!(
            "the cluster runs Kubernetes {version}, and the bundle has v{}",
            desired.lock.kubernetes
        );
        let name = &node.name;
        let is_under_way = cluster
            .version()
            .is_some_and(|it| it < desired.lock.kubernetes)
            && cluster
                .versions_of(API_SERVER)
                .iter()
                .any(|(_, it)| *it == desired.lock.kubernetes);
        let remedy = match (is_under_way, node.object) {
            (true, Some(_)) => format!(
                "an upgrade is under way: run `kbundle remove {name}`, and finish it with --exclude {name}"
            ),
            (true, None) => {
                format!("an upgrade is under way: finish it first, with --exclude {name}")
            }
            (false, _) => format!(
                "join it with a bundle of the cluster's version, or upgrade the cluster first with --exclude {name}"
            ),
        };
        problems.push(Problem::new(Check::Version, cause, remedy));
    } else if registry::of(desired, node).is_none() {
        let bundled =
            artifacts::image(desired, node, Purpose::Etcd).and_then(|image| image.tag.as_deref());
        let tag = cluster.config["etcd"]["local"]["imageTag"].as_str();
        if let Some(tag) = tag.filter(|&tag| {
            node.is_control_plane() && diff.artifacts.images.is_some() && Some(tag) != bundled
        }) {
            let remedy = format!(
                "build the bundle with etcd = \"{tag}\" under [kubernetes], unless the host can pull it"
            );
            problems.push(Problem::new(
                Check::Images,
                format!("the cluster will run etcd:{tag} on it, which the bundle lacks"),
                remedy,
            ));
        }
    }
    problems
}

/// Blocks a run on an etcd that is out of quota, unless the run raises that. Compacting drops history, so it must be asked for.
pub fn full_etcd(desired: &DesiredState) -> Option<Problem> {
    let cluster = desired.cluster.filter(|it| it.etcd_is_full)?;
    let cause = "etcd is out of quota, so the cluster can write nothing";
    (!raises_quota(desired, cluster)).then(|| Problem::new(Check::Etcd, cause, RELIEVE))
}

/// Stops a new cluster from taking the place of one whose data a restore has moved aside.
pub fn unfinished_restore(desired: &DesiredState, hosts: &[ObservedHost]) -> Option<Problem> {
    let is_to_be_created = desired.cluster.is_none() && !desired.is_restore();
    membership::unfinished_restore(hosts).filter(|_| is_to_be_created)
}

/// A problem unless the operator has named this cluster. A dry run names none.
pub fn check_confirmation(given: Option<&str>, cluster: &str) -> Option<Problem> {
    let given = given.filter(|&given| given != cluster)?;
    Some(Problem::new(
        Check::Confirm,
        format!("this is the cluster {cluster}, not {given}"),
        format!("check --hosts; if that is the cluster you mean, pass --confirm {cluster}"),
    ))
}
