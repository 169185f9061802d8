//! What a cluster's Nodes, pods and etcd members show to be wrong.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use kbundle_bundles::Addon;
use kbundle_manifests::Check;
use kbundle_protocol::API_COMPONENTS;
use serde_json::Value;

use crate::{
    Problem,
    kube::{
        ClusterState,
        etcd::{self, Alarm, NO_SPACE, RELIEVE},
        kube_proxy,
        objects::{self, KubeNode, full_name, is_ready, items, text},
    },
    model::{DesiredState, Node},
};

pub const PULL_ERRORS: [&str; 4] = [
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
];

/// What to look at.
pub struct Scope<'a> {
    pub nodes: Vec<&'a KubeNode>,
    pub addons: Vec<&'a Addon>,
    /// Also pods that have started before, which is a longer read.
    pub all_pods: bool,
}

impl Scope<'_> {
    /// What is wrong on a node that is down follows from that.
    fn ready_node(&self, pod: &Value) -> Option<&str> {
        let node = self
            .nodes
            .iter()
            .find(|node| pod["spec"]["nodeName"] == *node.name)?;
        node.is_ready().then_some(&node.name)
    }
}

pub fn of_node(object: &KubeNode) -> Vec<Problem> {
    let mut found = Vec::new();
    if !object.is_ready() {
        let cause = format!("the Node is not ready: {}", object.readiness());
        found.push(Problem::new(
            Check::Node,
            cause,
            "see `systemctl status containerd kubelet` there",
        ));
    }
    let conditions = object.conditions.iter();
    for pressure in conditions.filter(|it| it.type_.ends_with("Pressure") && it.status == "True") {
        found.push(Problem::new(
            Check::Node,
            pressure.message.as_ref().unwrap_or(&pressure.type_),
            "free some on the host: the kubelet evicts pods until then",
        ));
    }
    found
        .into_iter()
        .map(|problem| problem.on(&object.name))
        .collect()
}

/// Why its containers wait, each with its status.
fn waiting(pod: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let statuses = ["initContainerStatuses", "containerStatuses"]
        .into_iter()
        .flat_map(|key| items(&pod["status"][key]));
    statuses.filter_map(|status| Some((status["state"]["waiting"]["reason"].as_str()?, status)))
}

/// A problem for each static pod that is down. One that is only starting is left alone: it turns ready many seconds after it works.
pub fn crashing(static_pods: &[Value], scope: &Scope) -> Vec<Problem> {
    let problem = |pod: &Value| {
        let has_ended = pod["status"]["containerStatuses"][0]["state"]["terminated"].is_object();
        let is_down = has_ended || waiting(pod).any(|(reason, _)| reason != "ContainerCreating");
        let node = scope.ready_node(pod).filter(|_| is_down)?;
        Some(
            Problem::new(
                Check::Components,
                objects::trouble(pod),
                "see /etc/kubernetes/manifests and /var/log/pods there",
            )
            .on(node),
        )
    };
    static_pods.iter().filter_map(problem).collect()
}

/// A problem for each control plane with a component that has neither a manifest nor a pod.
pub fn lost_components(
    desired: &DesiredState,
    cluster: &ClusterState,
    scope: &Scope,
) -> Vec<Problem> {
    let problem = |node: &Node| {
        let name = node.name.as_str();
        scope.nodes.iter().find(|it| it.name == name)?;
        let has_pod = |component: &str| {
            cluster
                .components
                .iter()
                .any(|pod| pod["metadata"]["name"] == format!("{component}-{name}"))
        };
        let lost =
            Vec::from_iter(API_COMPONENTS.into_iter().filter(|&it| {
                !node.facts().kubernetes.components.contains_key(it) && !has_pod(it)
            }));
        let cause = format!("/etc/kubernetes/manifests has no {}", lost.join(", "));
        let remedy = "put its manifest back, or replace that control plane with `kbundle remove` and `kbundle apply`";
        (!lost.is_empty()).then(|| Problem::new(Check::Components, cause, remedy).on(name))
    };
    let members = desired
        .nodes
        .iter()
        .filter(|node| node.is_control_plane() && node.config().managed && node.worked());
    members.filter_map(problem).collect()
}

/// Members of etcd that count against its quorum, and do not help it.
pub fn of_members(cluster: &ClusterState) -> Vec<Problem> {
    let mut found = Vec::new();
    let control_planes = cluster.nodes.iter().filter(|it| it.is_control_plane());
    // kubeadm can give etcd another address than the Node's.
    let advertised = cluster.components.iter().filter_map(|pod| {
        let url = text(&pod["metadata"]["annotations"][etcd::ADVERTISED_URLS]);
        Some(
            url.strip_prefix("https://")?
                .parse::<SocketAddr>()
                .ok()?
                .ip(),
        )
    });
    let addresses = Vec::from_iter(
        control_planes
            .flat_map(|it| it.internal_ips.clone())
            .chain(advertised),
    );
    for member in cluster.etcd.iter().flatten() {
        let place = member.peer_urls.join(", ");
        if member.is_learner {
            found.push(Problem::new(
                Check::Etcd,
                format!("the member at {place} is still a learner"),
                "finish its join with `kbundle apply`",
            ));
        } else if !addresses.iter().any(|&ip| member.is_at(ip)) {
            let remedy = "it counts against the quorum: join that host with `kbundle apply`, or take it out with `kbundle remove`";
            found.push(Problem::new(
                Check::Etcd,
                format!("the member at {place} is on no control plane"),
                remedy,
            ));
        }
    }
    found
}

pub fn of_alarm(
    cluster: &ClusterState,
    Alarm {
        member_id,
        name: alarm,
    }: &Alarm,
) -> Problem {
    let remedy = match &**alarm {
        NO_SPACE => RELIEVE,
        _ => {
            "replace that control plane with `kbundle remove` and `kbundle apply`, then disarm the alarm"
        }
    };
    let names = cluster
        .etcd
        .iter()
        .flatten()
        .filter(|it| it.id == *member_id);
    names.fold(
        Problem::new(
            Check::Etcd,
            format!("etcd has raised the alarm {alarm}"),
            remedy,
        ),
        |problem, it| problem.on(&it.name),
    )
}

/// The images that a pod's containers cannot get.
pub fn unpulled_images(pod: &Value) -> impl Iterator<Item = &str> {
    let failing = waiting(pod).filter(|(reason, _)| PULL_ERRORS.contains(reason));
    // A container that has run reports the image that it ran.
    failing.filter_map(|(_, status)| {
        objects::containers(&pod["spec"]).find(|it| it["name"] == status["name"])?["image"].as_str()
    })
}

pub fn pulls(pods: &[Value], scope: &Scope) -> Vec<Problem> {
    let mut by_image: BTreeMap<&str, (BTreeSet<&str>, Vec<String>)> = BTreeMap::new();
    for pod in pods
        .iter()
        .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
    {
        for (node, image) in scope
            .ready_node(pod)
            .into_iter()
            .flat_map(|node| unpulled_images(pod).map(move |image| (node, image)))
        {
            let (nodes, names) = by_image.entry(image).or_default();
            nodes.insert(node);
            names.push(full_name(pod));
            names.dedup();
        }
    }
    let problem = |(image, (nodes, names)): (&str, (BTreeSet<&str>, Vec<String>))| {
        let others = match names.len() {
            1 => String::new(),
            all => format!(" and {} more", all - 1),
        };
        let remedy = "add it to `images` in kbundle.toml and apply the new bundle, or correct the workload's image or its imagePullPolicy";
        nodes.into_iter().fold(
            Problem::new(
                Check::Images,
                format!("{image} cannot be pulled, for the pod {}{others}", names[0]),
                remedy,
            ),
            Problem::on,
        )
    };
    by_image.into_iter().map(problem).collect()
}

pub fn of_kube_proxy(cluster: &ClusterState, pods: &[Value], scope: &Scope) -> Vec<Problem> {
    let whole = |cause| vec![Problem::new(Check::KubeProxy, cause, "run `kbundle apply`")];
    if cluster.kube_proxy_set().is_none() {
        return whole("its DaemonSet is gone");
    } else if cluster.kube_proxy_is_midway() {
        return whole("a change of it is under way, or was cut off");
    }
    let by_node = BTreeMap::from_iter(pods.iter().map(|pod| (text(&pod["spec"]["nodeName"]), pod)));
    let problem = |node: &&KubeNode| {
        let cause = match by_node.get(&*node.name) {
            Some(pod) if is_ready(pod) => return None,
            Some(pod) => format!(
                "it does not run: {}",
                waiting(pod)
                    .next()
                    .map_or("it has ended", |(reason, _)| reason)
            ),
            None => "it has no pod there".to_owned(),
        };
        Some(Problem::new(Check::KubeProxy, cause, kube_proxy::REMEDY).on(&node.name))
    };
    scope
        .nodes
        .iter()
        .filter(|node| node.is_ready())
        .filter_map(problem)
        .collect()
}

pub fn of_dns(cluster: &ClusterState) -> Problem {
    let (cause, remedy) = match &cluster.dns {
        None => ("CoreDNS's Deployment is gone", "run `kbundle apply`"),
        Some(dns) if dns["spec"]["replicas"] == 0 => (
            "CoreDNS is scaled to nothing",
            "run `kubectl -n kube-system scale deployment coredns --replicas 2`",
        ),
        Some(_) => (
            "CoreDNS is not ready",
            "see `kubectl -n kube-system describe pods,services -l k8s-app=kube-dns`",
        ),
    };
    Problem::new(Check::Dns, cause, remedy)
}
