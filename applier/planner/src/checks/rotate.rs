//! What blocks `rotate secrets-key`.

use kbundle_manifests::Check;
use kbundle_protocol::paths;

use crate::{
    Problem,
    diff::change::{self, API_SERVER},
    kube::{ClusterState, Overlay},
    model::{DesiredState, Node, has_own_encryption},
    plan::reboot,
};

pub fn blockers(desired: &DesiredState, cluster: &ClusterState) -> Vec<Problem> {
    let mut found = desired.problems.clone();
    let problem = |cause: &str, remedy: &str| Problem::new(Check::Encryption, cause, remedy);
    let is_foreign = |node: &Node| {
        let flag = node
            .facts()
            .kubernetes
            .components
            .get(API_SERVER)
            .and_then(|it| it.flag("encryption-provider-config"));
        flag.is_some_and(|path| {
            path != paths::ENCRYPTION_CONFIG || !desired.settings.has_encryption_key()
        })
    };
    if !desired.settings.ours {
        found.push(problem(
            "kbundle does not manage this cluster",
            "take it over with `kbundle adopt`",
        ));
    } else if has_own_encryption(&desired.inventory.cluster) || desired.selected().any(is_foreign) {
        found.push(problem(
            "the site has an encryption configuration of its own",
            "change the keys in that file, as Kubernetes' documentation describes",
        ));
    } else if cluster.etcd.is_none() {
        found.push(Problem::new(
            Check::ExternalEtcd,
            "kbundle cannot see into an external etcd, to check that every Secret has the new key",
            "rotate it by hand",
        ));
    } else if cluster.etcd_is_full {
        found.push(Problem::new(
            Check::Etcd,
            "etcd is out of quota",
            crate::kube::etcd::RELIEVE,
        ));
    }
    let is_left_out = |name: &str| {
        !desired
            .selected()
            .any(|it| it.name.as_str() == name && it.serves_api())
    };
    let nodes = cluster
        .nodes
        .iter()
        .filter(|it| it.is_control_plane())
        .map(|it| &*it.name);
    for name in nodes
        .chain(desired.etcd_members().map(|it| &*it.name))
        .filter(|name| is_left_out(name))
    {
        let remedy = "bring it up and include it, or take it out with `kbundle remove`";
        found.push(
            problem(
                "this control plane would not get the new key, and could then read no Secret",
                remedy,
            )
            .on(name),
        );
    }
    found.extend(desired.selected().filter_map(reboot::blocker));
    found
}

/// The control planes that do not run with the inventory's settings, which a rotation would bring along.
pub fn behind(desired: &DesiredState) -> Vec<Problem> {
    let wanted = Overlay::wanted(desired);
    let behind = desired
        .selected()
        .filter(|node| !change::aspects_behind(desired, node, &wanted).is_empty());
    let problem = |node: &Node| {
        let cause = "it does not run with the inventory's settings";
        Problem::new(Check::Drift, cause, "run `kbundle apply` first").on(&node.name)
    };
    behind.map(problem).collect()
}
