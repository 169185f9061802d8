//! Gives kube-proxy new settings or a new image, a node at a time, and takes them back if a node fails with them.
//!
//! Its DaemonSet would roll on over pods that crash, and wait for ever on a dead node. So it is told to replace
//! none, and kbundle deletes them in turn.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kbundle_bundles::Digest;
use kbundle_planner::{
    diff::change,
    kube::{
        Overlay,
        kube_proxy::{self, FORMER, NAME, Setup},
        objects::text,
    },
};
use serde_json::{Value, json};

use super::{
    undo::roll_back_after,
    workload::{IMAGE, set_image},
};
use crate::{
    clock::now_ahead_by,
    kube::{self, path},
    probe::{Failure, Hop},
    steps::{context::ApplyContext, probe},
    transport::Disconnected,
    wait::until_within,
};

/// On its pod template, and so on its pods.
const MARK: &str = "kbundle/settings";

pub async fn configure(run: &ApplyContext<'_>) -> Result<()> {
    let wanted = run
        .desired
        .cluster
        .and_then(|cluster| change::kube_proxy_config(run.desired, cluster));
    let config = wanted
        .map(|config| yaml_serde::to_string(&config))
        .transpose()?;
    change(run, |setup| {
        setup.config = config.unwrap_or(setup.config.clone())
    })
    .await?;
    run.amend_record(|record| record.applied.kube_proxy = Overlay::wanted(run.desired).kube_proxy)
        .await
}

pub async fn change(run: &ApplyContext<'_>, edit: impl FnOnce(&mut Setup)) -> Result<()> {
    let former = read(run).await?;
    let mut next = former.clone();
    edit(&mut next);
    if next != former {
        next.mark = Some(Digest::of(format!("{} {}", next.image, next.config)).to_string());
    }
    let hold = json!({"type": "OnDelete", "rollingUpdate": null});
    remember(run, json!(former).to_string().into(), &hold).await?;
    let finish = || remember(run, Value::Null, &former.strategy);
    let Err(error) = roll(run, &next, true).await else {
        return finish().await;
    };
    let undo = async {
        roll(run, &former, false).await?;
        finish().await
    };
    Err(roll_back_after(
        error,
        "kube-proxy went back to its former settings and image on every node",
        undo,
    )
    .await)
}

/// As it was before any change that is unfinished.
async fn read(run: &ApplyContext<'_>) -> Result<Setup> {
    let set: Value = run.api.get(&kube::kube_proxy_set()).await?;
    if let Some(former) = kube_proxy::former(&set) {
        return Ok(former);
    }
    let config = kube::entry(run.api, &kube::config_map(NAME), "config.conf").await?;
    Ok(Setup {
        config: config.context("kube-proxy has no config.conf")?,
        image: set
            .pointer(IMAGE)
            .map(text)
            .context("kube-proxy has no image")?
            .to_owned(),
        mark: set["spec"]["template"]["metadata"]["annotations"][MARK]
            .as_str()
            .map(str::to_owned),
        strategy: set["spec"]["updateStrategy"].clone(),
    })
}

async fn remember(run: &ApplyContext<'_>, former: Value, strategy: &Value) -> Result<()> {
    let patch = json!({"metadata": {"annotations": {FORMER: former}}, "spec": {"updateStrategy": strategy}});
    run.api
        .patch(&kube::kube_proxy_set(), &patch)
        .await
        .map(drop)
}

async fn roll(run: &ApplyContext<'_>, setup: &Setup, probes: bool) -> Result<()> {
    let api = run.api;
    api.patch(
        &kube::config_map(NAME),
        &json!({"data": {"config.conf": setup.config}}),
    )
    .await?;
    set_image(run, &kube::kube_proxy_set(), &setup.image).await?;
    api.patch(
        &kube::kube_proxy_set(),
        &json!({"spec": {"template": {"metadata": {"annotations": {MARK: setup.mark}}}}}),
    )
    .await?;
    let is_current =
        |pod: &Value| pod["metadata"]["annotations"][MARK].as_str() == setup.mark.as_deref();
    let pods = crate::kube::kube_proxy::pods(api, None).await?;
    let places = std::collections::BTreeSet::from_iter(
        pods.iter()
            .filter(|pod| probes || !is_current(pod))
            .map(|pod| text(&pod["spec"]["nodeName"])),
    );
    for object in kube::nodes(api)
        .await?
        .iter()
        .filter(|it| it.is_ready() && places.contains(&*it.name))
    {
        let name = &*object.name;
        let diff = run
            .diffs
            .iter()
            .find(|diff| diff.node.name.as_str() == name);
        let ahead = diff
            .map(|diff| diff.node.host.clock.0)
            .or(api.host().map(|diff| diff.clock.0));
        let stays_up = until_within(run.desired.inventory.upgrade.return_timeout, async || {
            let pods = crate::kube::kube_proxy::pods(api, Some(name)).await?;
            match pods.first() {
                Some(pod) if !is_current(pod) => {
                    api.delete(&path::of::<Pod>(&pod["metadata"])).await?;
                    Ok(Err("its former pod is still there".to_owned()))
                }
                // Waiting for more crashes would only keep the node's Services stale.
                Some(pod) if probes && kube_proxy::keeps_crashing(pod, 2) => {
                    Err(anyhow::anyhow!("it keeps failing"))
                }
                pod => Ok(
                    kube_proxy::instability(pod, now_ahead_by(ahead.unwrap_or_default()))
                        .map_or(Ok(()), Err),
                ),
            }
        });
        if let Err(error) = stays_up.await {
            if error.is::<Disconnected>() {
                return Err(error);
            }
            let logs = match diff {
                Some(diff) => run.agent(diff.node).pod_logs(&[NAME]).await,
                None => String::new(),
            };
            let cause = format!("{error:#}\n{}", logs.lines().last().unwrap_or_default());
            return Err(Failure::new(Hop::KubeProxy, cause.trim_end()))
                .with_context(|| format!("on {name}"));
        }
        if let Some(diff) =
            diff.filter(|diff| probes && run.desired.can_run_pods() && diff.node.worked())
        {
            probe::prove(run, diff)
                .await
                .with_context(|| format!("on {name}"))?;
        }
    }
    Ok(())
}
