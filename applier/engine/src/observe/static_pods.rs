//! Has kubeadm render a control plane's manifests, to find edits made by hand.

use anyhow::Result;
use kbundle_planner::{
    diff::change::{API_SERVER, ETCD},
    kube::objects::version,
    model::{DesiredState, JoinState, Node},
    render::{self, kubeadm},
};
use kbundle_protocol::{Edit, RenderManifests};

use crate::transport::Agent;

/// The edits made by hand to a control plane's manifests.
/// None are found on a node in the middle of a change, whose manifests rightly differ.
pub async fn edits(
    desired: &DesiredState<'_>,
    node: &Node<'_>,
    agent: &Agent,
) -> Result<Vec<Edit>> {
    let facts = node.facts();
    let running = &facts.kubernetes.components;
    let release = running.get(API_SERVER).and_then(|pod| version(&pod.image));
    // The installed kubeadm is the kubelet's, and renders alike within its minor.
    let kubeadm = node.object.and_then(|it| it.kubelet_version());
    let is_settled = node.join_state == JoinState::Member
        && desired.settings.ours
        && facts.receipt.generation.is_some()
        && !facts
            .receipt
            .unfinished
            .iter()
            .any(|it| it.rewrites_manifests())
        && kubeadm.map(|it| it.minor) == release.as_ref().map(|it| it.minor);
    let Some((cluster, release)) = desired.cluster.zip(release).filter(|_| is_settled) else {
        return Ok(Vec::new());
    };
    let mut config = cluster.config.clone();
    // etcd's flags depend on its version, which the configuration moves before this node does.
    if let Some(etcd) = running.get(ETCD).and_then(|pod| version(&pod.image)) {
        config["etcd"]["local"]["imageTag"] = etcd.to_string().into();
    }
    let render = |config| agent.call(RenderManifests { config });
    let expected = render(kubeadm::reconfigure(
        desired,
        node,
        config.clone(),
        &release,
    ))
    .await?;
    // One that a change of settings has not reached, or has reached first, runs with settings that are not on record.
    let applied = desired.settings.record.applied.digests(desired);
    let has_files = render::mounted_files(desired, node).is_some();
    let control_planes = || {
        desired
            .nodes
            .iter()
            .filter(|it| it.join_state == JoinState::Member && it.is_control_plane())
    };
    let is_in_step = |name: &String| {
        let own = facts.receipt.settings.get(name);
        // The digests also cover the inventory's files, which may be what has changed.
        own == applied.get(name)
            || (has_files
                && control_planes().all(|other| other.facts().receipt.settings.get(name) == own))
    };
    let compared = running.iter().filter(|(name, _)| is_in_step(name));
    let mut edits = Vec::from_iter(
        compared.filter_map(|(name, pod)| Edit::between(name, expected.get(name)?, pod)),
    );
    // A patch takes effect only when a manifest is next written. To lack a new one is no edit.
    if !edits.is_empty() && kubeadm::sites_patches(node.config()).is_some() {
        let plain = render(kubeadm::unpatched(desired, node, config, &release)).await?;
        let against_plain =
            |name: &String| Edit::between(name, plain.get(name)?, running.get(name)?);
        let shared = |edit: Edit| against_plain(&edit.component)?.shared_with(&edit);
        edits = edits.into_iter().filter_map(shared).collect();
    }
    Ok(edits)
}
