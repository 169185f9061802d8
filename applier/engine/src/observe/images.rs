//! Whether a node that joins can have the images of the workloads that may be placed on it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kbundle_bundles::oci;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    diff::{NodeDiff, change},
    kube::{
        ClusterState,
        objects::{self, KubeNode, containers, controller, full_name, text},
        scheduling::{HOSTNAME, admits},
    },
    model::{DesiredState, JoinState, Node},
    render::{labels_and_taints, registry},
};
use kbundle_protocol::{AskRegistry, TryConnect};
use serde_json::Value;

use crate::{kube::path, session::Session};

pub async fn check(
    desired: &DesiredState<'_>,
    diffs: &[NodeDiff<'_>],
    session: &Session<'_>,
) -> Result<Vec<Problem>> {
    // kbundle cannot tell what another runtime can pull.
    let is_checked = |diff: &&NodeDiff| {
        diff.node.join_state != JoinState::Member && diff.artifacts.images.is_some()
    };
    let joining = Vec::from_iter(diffs.iter().filter(is_checked));
    let is_same_version =
        |cluster: &&ClusterState| cluster.version().as_ref() == Some(&desired.lock.kubernetes);
    let Some(cluster) = desired
        .cluster
        .filter(|cluster| !joining.is_empty() && is_same_version(cluster))
    else {
        return Ok(Vec::new());
    };
    let pods: Vec<Value> = session
        .api
        .list(&path::all::<Pod>().fields("status.phase=Running"))
        .await?;
    let can_move = |pod: &&Value| {
        controller(pod).is_some_and(|owner| owner["kind"] != "DaemonSet" && owner["kind"] != "Node")
    };
    let templates = cluster
        .daemon_sets
        .iter()
        .map(|set| (set, &set["spec"]["template"]["spec"]));
    let mut workloads = Vec::from_iter(
        templates.chain(pods.iter().filter(can_move).map(|pod| (pod, &pod["spec"]))),
    );
    workloads.retain(|(object, _)| !is_replaced(desired, object));
    let checked = joining
        .iter()
        .map(|diff| check_node(desired, diff, &workloads, session));
    Ok(try_join_all(checked).await?.into_iter().flatten().collect())
}

/// This run gives its add-on other images. `object` is a DaemonSet or a pod.
fn is_replaced(desired: &DesiredState, object: &Value) -> bool {
    let metadata = &object["metadata"];
    let owner = text(&controller(object).unwrap_or(metadata)["name"]);
    // A Deployment names its ReplicaSet so.
    let revision = format!("-{}", text(&metadata["labels"]["pod-template-hash"]));
    let name = owner.strip_suffix(&revision).unwrap_or(owner);
    let is_kubeadms =
        metadata["namespace"] == "kube-system" && ["coredns", "kube-proxy"].contains(&name);
    let settings = &desired.settings;
    if is_kubeadms && settings.ours && settings.record.addons != change::addons(desired.lock) {
        return true;
    }
    let mut installed = desired.addons.iter().flat_map(|due| &due.installed);
    installed.any(|key| {
        key.is_workload() && metadata["namespace"] == key.namespace() && name == key.name()
    })
}

async fn check_node(
    desired: &DesiredState<'_>,
    diff: &NodeDiff<'_>,
    workloads: &[(&Value, &Value)],
    session: &Session<'_>,
) -> Result<Option<Problem>> {
    let object = as_it_will_be(desired, diff.node);
    let is_bundled = |image: &str| {
        diff.artifacts
            .images
            .iter()
            .flat_map(|set| &set.images)
            .any(|it| it.answers_to(image))
    };
    let (mut lacking, mut never_pulled) = (BTreeMap::new(), BTreeSet::new());
    for (workload, spec) in workloads.iter().filter(|(_, spec)| admits(&object, spec)) {
        for container in containers(spec) {
            let (image, pulls) = (
                text(&container["image"]),
                container["imagePullPolicy"] != "Never",
            );
            if !is_bundled(image) {
                lacking.entry(image).or_insert_with(|| full_name(workload));
                never_pulled.extend((!pulls).then_some(image));
            }
        }
    }
    let (agent, site) = (
        session.fleet.agent(diff.node.id()),
        registry::access(desired, diff.node),
    );
    let mirrored = BTreeMap::from_iter(
        lacking
            .keys()
            .filter(|_| site.is_some())
            .filter_map(|&image| Some((image, registry::manifest_path(desired, image)?))),
    );
    let others = lacking
        .keys()
        .filter(|image| !mirrored.contains_key(*image));
    let targets = Vec::from_iter(BTreeSet::from_iter(others.map(|image| registry_of(image))));
    let unreachable = agent.call(TryConnect { targets }).await?;
    let manifests = Vec::from_iter(mirrored.values().cloned());
    let absent = match site {
        Some(registry) => {
            agent
                .call(AskRegistry {
                    registry,
                    accept: oci::accepted(),
                    manifests,
                })
                .await?
        }
        None => Vec::new(),
    };
    lacking.retain(|image, _| match mirrored.get(image) {
        _ if never_pulled.contains(image) => true,
        Some(manifest) => absent.contains(manifest),
        None => unreachable.contains_key(&registry_of(image)),
    });
    let lines: String = lacking
        .iter()
        .map(|(image, user)| format!("\n{image}, for {user}"))
        .collect();
    let cause = format!(
        "the cluster will run images on it that the bundle lacks, and that it cannot pull:{lines}"
    );
    let remedy = "add them to `images` in kbundle.toml, unless the host has a mirror for them";
    Ok((!lacking.is_empty())
        .then(|| Problem::new(Check::Images, cause, remedy).on(&diff.node.name)))
}

fn as_it_will_be(desired: &DesiredState, node: &Node) -> KubeNode {
    let own = [
        ("kubernetes.io/os", "linux"),
        ("kubernetes.io/arch", node.host.platform.architecture()),
        (HOSTNAME, node.name.as_str()),
    ];
    let role = node
        .is_control_plane()
        .then_some((objects::CONTROL_PLANE, ""));
    let mut labels = labels_and_taints::labels(node);
    labels.extend(
        own.into_iter()
            .chain(role)
            .map(|(key, value)| (key.to_owned(), value.to_owned())),
    );
    KubeNode {
        name: node.name.to_string(),
        labels,
        taints: labels_and_taints::initial_taints(desired, node),
        ..KubeNode::default()
    }
}

/// As `host:port`.
fn registry_of(image: &str) -> String {
    let first = image.split_once('/').map(|(first, _)| first);
    match first.filter(|first| first.contains(['.', ':']) || *first == "localhost") {
        None | Some("docker.io") => "registry-1.docker.io:443".to_owned(),
        Some(host) if host.contains(':') && !host.ends_with(']') => host.to_owned(),
        Some(host) => format!("{host}:443"),
    }
}
