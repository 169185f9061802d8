//! What an earlier install has left on a host that would defeat the new node.

use std::path::Path;

use kbundle_manifests::Check;

use crate::{
    model::{DesiredState, JoinState, Node, RuntimeKind},
    problem::Problem,
    render::{kubelet::PACKAGED_DROP_IN, pod_network},
};

pub fn check(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    if node.join_state != JoinState::Fresh || node.rejoins {
        return Vec::new();
    }
    let (facts, mut found) = (node.facts(), Vec::new());
    let mut name = |path: &Path, effect: &str| {
        let cause = format!("{} {effect}", path.display());
        found.push(Problem::new(
            Check::Leftovers,
            cause,
            "delete that file, or move it to another directory",
        ));
    };
    for path in &facts.command_drop_ins {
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
