//! CoreDNS.

use anyhow::Result;
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kbundle_planner::kube::{
    dns,
    objects::{PodState, has_ready_replica, has_rolled_out},
    scheduling::HOSTNAME,
};
use serde_json::{Value, json};

use super::{context::ApplyContext, probe, rollout::roll_back_after};
use crate::{
    kube::{self, dns::SERVICE, path, watch},
    wait,
};

pub async fn read_corefile(run: &ApplyContext<'_>) -> Result<Option<String>> {
    kube::entry(run.api, &kube::config_map("coredns"), "Corefile").await
}

async fn write_corefile(run: &ApplyContext<'_>, corefile: &str) -> Result<()> {
    let patch = json!({"data": {"Corefile": corefile}});
    run.api
        .patch(&kube::config_map("coredns"), &patch)
        .await
        .map(drop)
}

/// Gives its pods these fields, and a Corefile.
async fn configure(run: &ApplyContext<'_>, corefile: Option<&str>, spec: Value) -> Result<()> {
    let mut template = json!({"spec": spec});
    if let Some(corefile) = corefile {
        write_corefile(run, corefile).await?;
        // A Corefile need not have the `reload` plugin, so the pods are replaced.
        template["metadata"] = json!({"annotations": {dns::IN_USE: dns::digest(corefile)}});
    }
    run.api
        .patch(&kube::coredns(), &json!({"spec": {"template": template}}))
        .await
        .map(drop)
}

/// Only replicas of one revision keep apart, so that a rollout works on a single node.
fn apart() -> Value {
    let term = json!({"labelSelector": {"matchLabels": {"k8s-app": SERVICE}}, "topologyKey": HOSTNAME, "matchLabelKeys": ["pod-template-hash"]});
    json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}})
}

/// Gives CoreDNS kbundle's settings.
/// After kubeadm has made it. Otherwise both replicas land on the first node to turn ready, and DNS dies with it.
pub async fn set_up(run: &ApplyContext<'_>) -> Result<()> {
    let desired = run.desired;
    let Some(kubeadms) = read_corefile(run).await? else {
        return Ok(());
    };
    let standalone = desired
        .settings
        .record
        .name_servers
        .is_empty()
        .then(|| dns::without_forwarding(&kubeadms));
    let former = desired.cluster.and_then(|cluster| cluster.corefile.clone());
    let corefile = desired
        .inventory
        .cluster
        .corefile
        .clone()
        .or(former)
        .or(standalone);
    // With kubeadm's period of ten seconds, a pod that works waits that long to get queries. It has as long to fail as before.
    let mut containers = run.api.get::<Value>(&kube::coredns()).await?["spec"]["template"]["spec"]
        ["containers"]
        .take();
    if let Some(probe) = containers.pointer_mut("/0/readinessProbe") {
        (probe["periodSeconds"], probe["failureThreshold"]) = (2.into(), 15.into());
    }
    let mut spec = if desired.inventory.hosts.len() > 1 {
        apart()
    } else {
        json!({})
    };
    spec["containers"] = containers;
    configure(run, corefile.as_deref(), spec).await
}

pub async fn set_corefile(run: &ApplyContext<'_>) -> Result<()> {
    change(
        run,
        configure(
            run,
            run.desired.inventory.cluster.corefile.as_deref(),
            json!({}),
        ),
    )
    .await
}

/// Restarts CoreDNS for another Corefile.
/// After an add-on. If it has replaced the `former` Corefile, CoreDNS would load the new one only after the run.
pub async fn take_up_corefile(run: &ApplyContext<'_>, former: Option<String>) -> Result<()> {
    match read_corefile(run)
        .await?
        .filter(|now| former.as_ref().is_some_and(|it| it != now))
    {
        Some(now) => change_from(run, former, configure(run, Some(&now), json!({}))).await,
        None => Ok(()),
    }
}

pub async fn spread(run: &ApplyContext<'_>) -> Result<()> {
    change(run, configure(run, None, apart())).await
}

pub async fn give_budget(run: &ApplyContext<'_>) -> Result<()> {
    let spec = json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": {"k8s-app": SERVICE}}});
    run.api
        .put(
            &path::system::<PodDisruptionBudget>(),
            &json!({"metadata": {"name": "kbundle-coredns"}, "spec": spec}),
        )
        .await
}

/// Makes a change to CoreDNS. If it worked before and does not with that, it goes back.
pub async fn change(
    run: &ApplyContext<'_>,
    forward: impl Future<Output = Result<()>>,
) -> Result<()> {
    change_from(run, read_corefile(run).await?, forward).await
}

async fn change_from(
    run: &ApplyContext<'_>,
    corefile: Option<String>,
    forward: impl Future<Output = Result<()>>,
) -> Result<()> {
    if run
        .desired
        .cluster
        .is_none_or(|cluster| cluster.dns_servers.is_empty())
    {
        return forward.await;
    }
    let before: Value = run.api.get(&kube::coredns()).await?;
    let witness = run
        .diffs
        .iter()
        .filter(|diff| diff.node.worked())
        .max_by_key(|diff| diff.node.facts().receipt.proven);
    let checked = async {
        probe::mark_unproven(run, witness).await?;
        forward.await?;
        await_ready(run).await?;
        match witness {
            Some(diff) => probe::prove(run, diff).await,
            None => Ok(()),
        }
    };
    let Err(error) = checked.await else {
        return Ok(());
    };
    let undo = async {
        if let Some(corefile) = &corefile {
            write_corefile(run, corefile).await?;
        }
        let now: Value = run.api.get(&kube::coredns()).await?;
        let template = undoing(&now["spec"]["template"], &before["spec"]["template"]);
        run.api
            .patch(&kube::coredns(), &json!({"spec": {"template": template}}))
            .await?;
        await_ready(run).await
    };
    Err(roll_back_after(error, "CoreDNS went back to what it had", undo).await)
}

/// The merge patch that turns `now` into `before`.
fn undoing(now: &Value, before: &Value) -> Value {
    match (now.as_object(), before.as_object()) {
        (Some(fields), Some(former)) => Value::from_iter(
            fields
                .keys()
                .chain(former.keys())
                .map(|key| (key.clone(), undoing(&now[key], &before[key]))),
        ),
        _ => before.clone(),
    }
}

pub async fn await_ready(run: &ApplyContext<'_>) -> Result<()> {
    let pods = path::system::<Pod>().labels(&format!("k8s-app={SERVICE}"));
    watch::until(
        run.api,
        &[kube::coredns(), pods.clone()],
        run.desired
            .inventory
            .upgrade
            .return_timeout
            .min(wait::TIME_LIMIT),
        async || {
            let Some(deployment) = run.api.find::<Value>(&kube::coredns()).await? else {
                return Ok(Ok(()));
            };
            let pods: Vec<PodState> = run.api.list(&pods).await?;
            // A replica that has no node to itself yet is not waited for.
            Ok(match pods.iter().find(|pod| pod.is_starting()) {
                Some(pod) => Err(pod.trouble()),
                None if has_rolled_out(&deployment) && has_ready_replica(&deployment) => Ok(()),
                None => Err(pods
                    .iter()
                    .find(|pod| !pod.is_ready())
                    .map_or("CoreDNS has no ready pod".to_owned(), PodState::trouble)),
            })
        },
    )
    .await
}
