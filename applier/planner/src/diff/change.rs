//! What separates a running cluster from the bundle and the inventory, beyond files on hosts. No I/O.

use kbundle_bundles::{Lock, Purpose};
use kbundle_protocol::{StaticPod, Unfinished};
use semver::Version;
use serde_json::Value;

use super::node::NodeDiff;
use crate::{
    kube::{ClusterState, Overlay, Record, kube_proxy, objects::version},
    model::{DesiredState, JoinState, Node},
    render::overlay::{self, Aspect},
};

pub const API_SERVER: &str = "kube-apiserver";
pub const ETCD: &str = "etcd";

/// What a member of the cluster has to go through.
#[derive(Debug, Default)]
pub struct Change {
    /// `kubeadm upgrade` of its static pods.
    pub control_plane: bool,
    /// The programs that start its pods are replaced.
    pub programs: bool,
    /// Its kubelet or runtime is among them, which takes a drain.
    pub drains: bool,
    /// `None` if its control plane runs with the inventory's settings.
    pub settings: Option<Vec<Aspect>>,
}

impl Change {
    pub fn of(desired: &DesiredState, diff: &NodeDiff) -> Self {
        let node = diff.node;
        if node.join_state != JoinState::Member || node.is_being_adopted() {
            return Self::default();
        }
        let runs_pods = |path: &String| {
            ["bin/kubelet", "bin/containerd", "bin/runc"]
                .iter()
                .any(|name| path.starts_with(name))
        };
        let drains = node.is_midway(Unfinished::Programs)
            || diff.findings.new_programs.iter().any(runs_pods);
        let has_new_plugins = desired.settings.has_default_network()
            && diff
                .findings
                .new_programs
                .iter()
                .any(|path| path.starts_with("cni/"));
        Self {
            control_plane: node.is_midway(Unfinished::ControlPlane)
                || !outdated_components(desired, node).is_empty(),
            programs: drains || has_new_plugins,
            drains,
            settings: changed_aspects(desired, node),
        }
    }
}

/// The components that are not at the bundle's version.
/// Each as `NAME FROM → TO`. An etcd that is newer than the bundle's stays.
pub fn outdated_components(desired: &DesiredState, node: &Node) -> Vec<String> {
    let outdated = |(name, pod): (&String, &StaticPod)| {
        let running = version(&pod.image)?;
        let wanted = match &**name {
            ETCD => bundled_etcd(desired).filter(|bundled| *bundled > running)?,
            _ => desired.lock.kubernetes.clone(),
        };
        (running != wanted).then(|| format!("{name} {running} → {wanted}"))
    };
    node.facts()
        .kubernetes
        .components
        .iter()
        .filter_map(outdated)
        .collect()
}

fn changed_aspects(desired: &DesiredState, node: &Node) -> Option<Vec<Aspect>> {
    if !node.is_control_plane() || !desired.settings.ours {
        return None;
    }
    let changed = aspects_behind(desired, node, &Overlay::wanted(desired));
    (!changed.is_empty() || node.is_midway(Unfinished::Settings)).then_some(changed)
}

/// The aspects in which a control plane does not run with `overlay`.
pub fn aspects_behind(desired: &DesiredState, node: &Node, overlay: &Overlay) -> Vec<Aspect> {
    let (wanted, noted) = (overlay.digests(desired), &node.facts().receipt.settings);
    let differs = |aspect: &Aspect| wanted.get(aspect.name()) != noted.get(aspect.name());
    Aspect::ALL.into_iter().filter(differs).collect()
}

pub fn bundled_tag(lock: &Lock, purpose: Purpose) -> Option<&str> {
    lock.images
        .iter()
        .find(|image| image.purpose == purpose)?
        .tag
        .as_deref()
}

pub fn bundled_etcd(desired: &DesiredState) -> Option<Version> {
    version(bundled_tag(desired.lock, Purpose::Etcd)?)
}

/// The images of kube-proxy and CoreDNS, for the cluster's record.
pub fn addons(lock: &Lock) -> Vec<String> {
    let image = |purpose| lock.images.iter().find(|image| image.purpose == purpose);
    [Purpose::KubeProxy, Purpose::Coredns]
        .into_iter()
        .filter_map(image)
        .map(|image| image.name())
        .collect()
}

/// The record of a cluster that has just been created.
pub fn first_record(desired: &DesiredState) -> Record {
    Record {
        applied: Overlay::wanted(desired),
        addons: addons(desired.lock),
        ..desired.settings.record.clone()
    }
}

/// kubeadm's configuration as it should be. Its version is left to `kubeadm upgrade`.
pub fn cluster_config(desired: &DesiredState, cluster: &ClusterState, upgrades: bool) -> Value {
    let mut config =
        Overlay::wanted(desired).onto(&desired.settings.record.applied, &cluster.config);
    let running = cluster
        .versions_of(ETCD)
        .into_iter()
        .map(|(_, version)| version)
        .max();
    let bundled = bundled_tag(desired.lock, Purpose::Etcd);
    if let Some(local) = config
        .pointer_mut("/etcd/local")
        .and_then(Value::as_object_mut)
        && let Some(tag) = etcd_tag(
            local.get("imageTag").and_then(Value::as_str),
            running,
            bundled,
            upgrades,
        )
    {
        local.insert("imageTag".to_owned(), tag.into());
    }
    if upgrades {
        drop_removed_gates(&mut config, desired.minor());
    }
    config
}

pub(crate) fn drop_removed_gates(config: &mut Value, minor: crate::model::Minor) {
    for gate in minor.removed_gates() {
        let gates = config
            .get_mut("featureGates")
            .and_then(Value::as_object_mut);
        let was_on = gates.and_then(|it| it.remove(gate)) == Some(true.into());
        if was_on && gate == "PublicKeysECDSA" {
            config["encryptionAlgorithm"] = crate::render::kubeadm::ALGORITHM.into();
        }
    }
}

/// The tag that is to replace the `configured` one, if any.
/// Without one, an upgrade would choose an etcd that the bundle may lack. One that was given up leaves a tag that no member runs.
fn etcd_tag(
    configured: Option<&str>,
    running: Option<Version>,
    bundled: Option<&str>,
    upgrades: bool,
) -> Option<String> {
    let wanted = match upgrades {
        true => running.max(bundled.and_then(version))?,
        false => running.filter(|it| configured.and_then(version).is_some_and(|tag| tag > *it))?,
    };
    let bundled = bundled.filter(|tag| version(tag).as_ref() == Some(&wanted));
    Some(bundled.map_or(wanted.to_string(), str::to_owned))
}

/// kube-proxy's configuration as it should be, if the inventory has changed it.
pub fn kube_proxy_config(desired: &DesiredState, cluster: &ClusterState) -> Option<Value> {
    let (applied, wanted) = (
        &desired.settings.record.applied.kube_proxy,
        Overlay::wanted(desired).kube_proxy,
    );
    let live = cluster
        .kube_proxy
        .as_ref()
        .filter(|_| desired.settings.ours && *applied != wanted)?;
    // The ConfigMap holds what a run that was cut off had put there.
    let former = cluster.kube_proxy_set().and_then(kube_proxy::former);
    let former: Option<Value> =
        former.and_then(|it| kbundle_manifests::yaml::value(&it.config).ok());
    Some(overlay::rebased(
        former.as_ref().unwrap_or(live),
        applied,
        &wanted,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etcds_tag_rises_with_an_upgrade_and_returns_when_that_is_given_up() {
        let (old, new) = (Some("3.5.21-0"), Some("3.5.24-0"));
        let tag = |configured, bundled, upgrades| {
            etcd_tag(configured, version("3.5.21-0"), bundled, upgrades)
        };
        assert_eq!(tag(old, new, true).as_deref(), new);
        assert_eq!(tag(new, old, false).as_deref(), old);
        assert_eq!([tag(old, new, false), tag(None, new, false)], [None, None]);
    }
}
