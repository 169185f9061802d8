//! What an earlier install or the site has left on a host that would defeat a new node, or stall an upgrade.

use std::path::Path;

use kbundle_manifests::Check;
use kbundle_protocol::paths;

use super::forwarding;
use crate::{
    diff::{NodeDiff, change::Change},
    model::{DesiredState, JoinState, Node, RuntimeKind},
    problem::Problem,
    render::{kubelet::PACKAGED_DROP_IN, pod_network, vip},
};

pub fn check(desired: &DesiredState, diff: &NodeDiff) -> Vec<Problem> {
    let (node, change) = (diff.node, Change::of(desired, diff));
    if node.join_state == JoinState::Fresh && !node.rejoins {
        [files(desired, node), twins(node), network(desired, node)].concat()
    } else if change.control_plane || change.settings.is_some() {
        twins(node)
    } else {
        Vec::new()
    }
}

fn stray(path: &Path, effect: &str) -> Problem {
    let cause = format!("{} {effect}", path.display());
    Problem::new(
        Check::Leftovers,
        cause,
        "delete that file, or move it to another directory",
    )
}

/// Of two files for one static pod the kubelet runs either, so a copy such as `etcd.yaml.bak` can hold a component back.
fn twins(node: &Node) -> Vec<Problem> {
    let twin = |(path, pod): &(std::path::PathBuf, String)| {
        let name = pod.strip_prefix("kube-system/")?;
        let is_ours = paths::COMPONENTS.contains(&name) || name == vip::POD_NAME;
        (is_ours && *path != paths::manifest(name)).then(|| {
            stray(
                path,
                &format!("is a second manifest of {name}, and the kubelet may run it"),
            )
        })
    };
    node.facts()
        .leftovers
        .static_pods
        .iter()
        .filter_map(twin)
        .collect()
}

fn network(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    let (left, pods) = (&node.facts().leftovers, &desired.settings.pod_cidrs);
    if !desired.settings.has_default_network() {
        return Vec::new();
    }
    let routes = left.routes.iter().filter(|route| {
        pods.iter()
            .any(|range| range.contains(*route) && range != *route)
    });
    let routes = routes.map(|route| {
        (
            format!("its route to {route} would take pods' traffic"),
            format!("remove it there, and from whatever makes it at boot:\nip route del {route}"),
        )
    });
    let chains = forwarding::closed(&left.ruleset, pods)
        .into_iter()
        .map(|(chain, commands)| {
            (
                format!("the nftables chain {chain} would drop pods' traffic"),
                format!("add these rules there, and to the file that loads that chain:{commands}"),
            )
        });
    routes
        .chain(chains)
        .map(|(cause, remedy)| Problem::new(Check::Leftovers, cause, remedy))
        .collect()
}

fn files(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    let (facts, mut found) = (node.facts(), Vec::new());
    let mut name = |path: &Path, effect: &str| found.push(stray(path, effect));
    // With a CA it is in a cluster, which another check reports.
    if facts.receipt.membership.is_none() && facts.kubernetes.ca.is_none() {
        for component in facts.kubernetes.components.keys() {
            name(&paths::manifest(component), "is from an earlier cluster");
        }
    }
    for path in &facts.leftovers.command_drop_ins {
        let is_kubelets = path.with_file_name("").ends_with("kubelet.service.d");
        if is_kubelets && path.file_name() != Path::new(PACKAGED_DROP_IN).file_name() {
            name(path, "would replace the kubelet's command");
        } else if !is_kubelets && node.runtime.kind == RuntimeKind::Bundled {
            name(path, "would replace containerd's command");
        }
    }
    // The runtime takes the first by name.
    let own = node.runtime.cni_config.join(pod_network::CONFIG);
    for path in facts
        .leftovers
        .pod_networks
        .iter()
        .filter(|_| desired.settings.has_default_network())
    {
        if path.parent() == own.parent() && *path < own {
            name(path, "would give pods another network than the cluster's");
        }
    }
    found
}
