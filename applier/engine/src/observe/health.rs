//! What a few reads of the API show to be wrong. `status` reports it, and `apply` does not succeed with it.

use anyhow::Result;
use futures_util::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use kbundle_bundles::Purpose;
use kbundle_manifests::Check;
use kbundle_planner::{
    Problem,
    checks::health::{
        PULL_ERRORS, Scope, crashing, lost_components, of_alarm, of_dns, of_kube_proxy, of_members,
        pulls,
    },
    kube::{
        ClusterState,
        objects::{items, text},
    },
    model::DesiredState,
    render::{overlay::Aspect, vip},
};
use kbundle_protocol::PROBE_PREFIX;
use serde_json::{Value, json, value::RawValue};

use super::addons::installed;
use crate::{
    clock,
    kube::{api::Api, election, etcd, kube_proxy, path},
};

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
