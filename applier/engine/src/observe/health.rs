//! What a few reads of the API show to be wrong. `status` reports it, and `apply` does not succeed with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kbundle_bundles::{Addon, Purpose};
use kbundle_manifests::Check;
use kbundle_planner::kube::etcd::{Alarm, NO_SPACE};
use kbundle_planner::{
    Problem,
    kube::{
        ClusterState,
        objects::{self, KubeNode, full_name, is_ready, items, text},
    },
    model::{DesiredState, Node},
    render::{overlay::Aspect, vip},
};
use kbundle_protocol::{API_COMPONENTS, PROBE_PREFIX};
use serde_json::{Value, json, value::RawValue};

use super::addons::installed;
use crate::{
    clock,
    kube::{api::Api, election, etcd, kube_proxy, path},
    probe::Hop,
};

const PULL_ERRORS: [&str; 4] = [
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

/// The trouble that the API shows. `cluster` may be newer than the one in `desired`.
pub async fn find(
    desired: &DesiredState<'_>,
    api: &Api<'_>,
    cluster: &ClusterState,
    scope: &Scope<'_>,
) -> Result<Vec<Problem>> {
    let mut found = crashing(&cluster.components, scope);
    found.extend(of_members(cluster));
    found.extend(lost_components(desired, cluster, scope));
    let alarms = async {
        if cluster.etcd.is_some() {
            etcd::alarms(api).await
        } else {
            Ok(Vec::new())
        }
    };
    let pending = if scope.all_pods {
        "status.phase!=Succeeded"
    } else {
        "status.phase=Pending"
    };
    let pods = path::all::<Pod>().fields(pending);
    let (alarms, pods, proxies, addons, admission, idle, lvscare) = futures_util::try_join!(
        alarms,
        with_pull_errors(api, &pods),
        kube_proxy::pods(api, None),
        installed::problems(api, &scope.addons),
        of_admission(api, &["default", "kube-system"]),
        leaderless(api, cluster),
        lvscare_pods(desired, api)
    )?;
    found.extend(idle.into_iter().chain(crashing(&lvscare, scope)));
    found.extend(alarms.iter().map(|alarm| of_alarm(cluster, alarm)));
    found.extend(addons.into_iter().chain(admission));
    found.extend(pulls(&pods, scope));
    if desired.has_kube_proxy() {
        found.extend(of_kube_proxy(cluster, &proxies, scope));
    }
    if desired.has_dns() && desired.can_run_pods() && cluster.dns_servers.is_empty() {
        found.push(of_dns(cluster));
    }
    Ok(found)
}

/// Only the pods that mention such an error are parsed, since a cluster may have very many others.
async fn with_pull_errors(api: &Api<'_>, pods: &path::ApiPath) -> Result<Vec<Value>> {
    let mentions_one = |text: &str| PULL_ERRORS.iter().any(|it| text.contains(it));
    let found: Vec<Box<RawValue>> = api
        .list_where::<Box<RawValue>>(pods, |pod| mentions_one(pod.get()))
        .await?;
    let parsed = found.iter().map(|pod| Ok(serde_json::from_str(pod.get())?));
    parsed.collect()
}

/// A rule that refuses a pod is the site's wish. A webhook that is down refuses every pod.
pub async fn of_admission(api: &Api<'_>, namespaces: &[&str]) -> Result<Option<Problem>> {
    let trials = namespaces.iter().map(|namespace| try_pod(api, namespace));
    let found = futures_util::future::try_join_all(trials).await?;
    Ok(found.into_iter().flatten().next())
}

async fn try_pod(api: &Api<'_>, namespace: &str) -> Result<Option<Problem>> {
    // Pod Security comes before validating webhooks, so its strictest level must pass.
    let restricted = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let container = json!({"name": "trial", "image": "none", "securityContext": restricted});
    let trial =
        json!({"metadata": {"generateName": PROBE_PREFIX}, "spec": {"containers": [container]}});
    let path = &path::within::<Pod>(namespace).with("dryRun=All&timeout=4s");
    let refusal = api.try_create(path, &trial).await?.err();
    let remedy = "bring that webhook's pods back, or delete its configuration";
    Ok(refusal
        .filter(|it| it.contains("failed calling webhook"))
        .map(|it| {
            Problem::new(
                Check::Admission,
                format!("the API takes no pod: {it}"),
                remedy,
            )
        }))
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

/// Why its containers wait, each with its status.
fn waiting(pod: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let statuses = ["initContainerStatuses", "containerStatuses"]
        .into_iter()
        .flat_map(|key| items(&pod["status"][key]));
    statuses.filter_map(|status| Some((status["state"]["waiting"]["reason"].as_str()?, status)))
}

/// A problem for each static pod that is down. One that is only starting is left alone: it turns ready many seconds after it works.
fn crashing(static_pods: &[Value], scope: &Scope) -> Vec<Problem> {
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
fn lost_components(desired: &DesiredState, cluster: &ClusterState, scope: &Scope) -> Vec<Problem> {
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
fn of_members(cluster: &ClusterState) -> Vec<Problem> {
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

/// A problem for each of the controller manager and the scheduler whose lease nobody renews.
async fn leaderless(api: &Api<'_>, cluster: &ClusterState) -> Result<Vec<Problem>> {
    let now = clock::now_ahead_by(api.host().map_or(0.0, |it| it.clock.0));
    let has_other_lease = |pod: &Value| {
        let mut flags = items(&pod["spec"]["containers"][0]["command"])
            .iter()
            .map(text);
        flags.any(|it| it == "--leader-elect=false" || it.starts_with("--leader-elect-resource"))
    };
    let problem = async |component: &str| {
        let mut pods = cluster
            .components
            .iter()
            .filter(|pod| pod["metadata"]["labels"]["component"] == component);
        let is_idle =
            !pods.any(has_other_lease) && election::is_vacant(api, component, now).await?;
        let remedy = "see its logs in /var/log/pods on the control planes, and their clocks";
        anyhow::Ok(is_idle.then(|| {
            Problem::new(
                Check::Components,
                format!("no {component} leads, so none works"),
                remedy,
            )
        }))
    };
    let found = try_join_all(
        Aspect::ALL
            .into_iter()
            .filter_map(Aspect::electing)
            .map(problem),
    )
    .await?;
    Ok(found.into_iter().flatten().collect())
}

async fn lvscare_pods(desired: &DesiredState<'_>, api: &Api<'_>) -> Result<Vec<Value>> {
    if desired
        .lock
        .images
        .iter()
        .all(|it| it.purpose != Purpose::Lvscare)
    {
        return Ok(Vec::new());
    }
    let mut pods: Vec<Value> = api.list(&path::system::<Pod>()).await?;
    pods.retain(|pod| text(&pod["metadata"]["name"]).starts_with(vip::POD_NAME));
    Ok(pods)
}

fn of_alarm(
    cluster: &ClusterState,
    Alarm {
        member_id,
        name: alarm,
    }: &Alarm,
) -> Problem {
    let remedy = match &**alarm {
        NO_SPACE => etcd::RELIEVE,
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

fn pulls(pods: &[Value], scope: &Scope) -> Vec<Problem> {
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

fn of_kube_proxy(cluster: &ClusterState, pods: &[Value], scope: &Scope) -> Vec<Problem> {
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
        Some(Problem::new(Check::KubeProxy, cause, Hop::KubeProxy.remedy()).on(&node.name))
    };
    scope
        .nodes
        .iter()
        .filter(|node| node.is_ready())
        .filter_map(problem)
        .collect()
}

fn of_dns(cluster: &ClusterState) -> Problem {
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
