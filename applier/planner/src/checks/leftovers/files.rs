//! Stray manifests, drop-ins and CNI configurations.

use std::path::Path;

use kbundle_protocol::{DropIn, StrayPod, paths};

use super::problem;
use crate::{
    model::{DesiredState, Node, RuntimeKind},
    problem::Problem,
    render::{kubelet::PACKAGED_DROP_IN, vip},
};

fn stray(path: &Path, effect: &str) -> Problem {
    let remedy = "delete that file, or move it to another directory";
    problem(format!("{} {effect}", path.display()), remedy.to_owned())
}

/// Of two files for one static pod the kubelet runs either, so a copy such as `etcd.yaml.bak` can hold a component back.
pub fn twins(node: &Node) -> Vec<Problem> {
    let twin = |pod: &StrayPod| {
        let name = pod.name.strip_prefix("kube-system/")?;
        let is_ours = paths::COMPONENTS.contains(&name) || name == vip::POD_NAME;
        let effect = format!("is a second manifest of {name}, and the kubelet may run it");
        (is_ours && pod.path != paths::manifest(name)).then(|| stray(&pod.path, &effect))
    };
    let pods = &node.facts().leftovers.static_pods;
    pods.iter().filter_map(twin).collect()
}

/// A member may have a command of the site's, as long as that runs the program which an upgrade replaces.
pub fn drop_ins(node: &Node, is_new: bool) -> Vec<Problem> {
    let judge = |drop_in: &DropIn| {
        let path = &drop_in.path;
        let is_kubelets = path.with_file_name("").ends_with("kubelet.service.d");
        let is_harmless = match is_kubelets {
            true => path.file_name() == Path::new(PACKAGED_DROP_IN).file_name(),
            false => node.runtime.kind != RuntimeKind::Bundled,
        };
        if is_harmless || node.facts().receipt.paths.contains_key(path) {
            return None;
        }
        let service = if is_kubelets {
            "the kubelet"
        } else {
            "containerd"
        };
        let is_another = |program: &str| {
            let is_ours = [paths::COMMANDS, paths::PROGRAMS]
                .iter()
                .any(|it| program.starts_with(it));
            !is_ours && (program.ends_with("/kubelet") || program.ends_with("/containerd"))
        };
        let effect = match (&drop_in.program, &drop_in.missing) {
            (Some(program), _) if is_new || is_another(program) => {
                format!("would replace {service}'s command")
            }
            (_, Some(missing)) => {
                format!("would keep {service} from starting, as {missing} is missing")
            }
            _ => return None,
        };
        Some(stray(path, &effect))
    };
    let all = &node.facts().leftovers.drop_ins;
    all.iter().filter_map(judge).collect()
}

pub fn of_new_node(desired: &DesiredState, node: &Node) -> Vec<Problem> {
    let (facts, mut found) = (node.facts(), Vec::new());
    // With a CA it is in a cluster, which another check reports.
    if facts.receipt.membership.is_none() && facts.kubernetes.ca.is_none() {
        for component in facts.kubernetes.components.keys() {
            found.push(stray(
                &paths::manifest(component),
                "is from an earlier cluster",
            ));
        }
    }
    let foreign = |path: &Path| !facts.receipt.paths.contains_key(path);
    for pod in facts
        .leftovers
        .static_pods
        .iter()
        .filter(|it| foreign(&it.path))
    {
        let own = [
            desired.settings.record.vip,
            desired.inventory.cluster.floating_ip,
        ];
        if let Some(ip) = own.iter().flatten().find(|it| pod.addresses.contains(it)) {
            found.push(stray(
                &pod.path,
                &format!("would run a pod that may take over {ip}"),
            ));
        }
    }
    // The runtime takes the first by name, and until the cluster's own is written, any other.
    let own = node.runtime.cni_config.join(paths::POD_NETWORK_CONFIG);
    let brings_network = desired.settings.has_default_network() || desired.has_network_addon();
    for path in facts
        .leftovers
        .pod_networks
        .iter()
        .filter(|_| brings_network)
    {
        let gives_no_address = *path > own && path.to_string_lossy().contains("loopback");
        if path.parent() == own.parent() && *path != own && foreign(path) && !gives_no_address {
            found.push(stray(
                path,
                "would give pods another network than the cluster's",
            ));
        }
    }
    found
}
