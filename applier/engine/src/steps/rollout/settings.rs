//! Gives control planes the inventory's changed settings, and takes back any that one does not run with.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kbundle_planner::{
    diff::{
        NodeDiff,
        change::{self, Change},
    },
    kube::{
        Overlay,
        objects::{is_ready, trouble},
    },
    model::Node,
    render::overlay::Aspect,
};
use kbundle_protocol::{
    Checkpoint, Discard, Leftover, NoteSettings, PartKind, ReadFile, ReadVitals, Release,
    RestartComponents, Rollback, Unfinished, paths,
};
use serde_json::{Value, json};

use super::{checkpoint, control_plane, scheduling};
use crate::{
    kube::{self, path, watch},
    runner::reword,
    steps::{context::ApplyContext, join, kubeadm, nodes::await_ready, probe},
};

const CHANGE: Unfinished = Unfinished::Settings;

fn cluster_config(run: &ApplyContext, upgrades: bool) -> Result<Value> {
    Ok(change::cluster_config(
        run.desired,
        run.desired.cluster.context("there is no cluster")?,
        upgrades,
    ))
}

/// The configuration comes before the record, so that a run that is cut off between them makes the same change again.
pub async fn set_config(run: &ApplyContext<'_>, diff: &NodeDiff<'_>, upgrades: bool) -> Result<()> {
    kubeadm::validate(run, diff.node, Some(diff.artifacts.generation.id())).await?;
    let text = yaml_serde::to_string(&cluster_config(run, upgrades)?)?;
    run.api
        .patch(
            &kube::config_map("kubeadm-config"),
            &json!({"data": {"ClusterConfiguration": text}}),
        )
        .await?;
    run.amend_record(|record| record.applied.cluster = Overlay::wanted(run.desired).cluster)
        .await
}

fn replaced_paths(diff: &NodeDiff, aspects: &[Aspect]) -> Vec<PathBuf> {
    let stems = aspects.iter().flat_map(|&aspect| aspect.certificates());
    let keys = stems
        .flat_map(|(stem, _)| ["crt", "key"].map(|ending| Path::new(stem).with_extension(ending)));
    let manifests = aspects
        .iter()
        .filter_map(|aspect| aspect.component())
        .map(paths::manifest);
    let mounted = diff
        .part(PartKind::MountedFiles)
        .into_iter()
        .flat_map(|part| &part.files);
    keys.chain(manifests)
        .chain(mounted.map(|file| file.path.clone()))
        .collect()
}

pub async fn reconfigure(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (node, agent) = (diff.node, run.agent(diff.node));
    let Change {
        settings,
        control_plane: was_upgraded,
        programs: is_staged,
        ..
    } = Change::of(run.desired, diff);
    let aspects = settings.unwrap_or_default();
    let roll_back = || {
        agent.call(Rollback {
            change: CHANGE,
            units: Vec::new(),
        })
    };
    let release = || agent.call(Release { change: CHANGE });
    // An upgrade has ended that change.
    if node.is_midway(CHANGE) && !was_upgraded {
        checkpoint::restore(agent, CHANGE).await?;
    }
    kubeadm::validate(run, node, is_staged.then(|| diff.artifacts.generation.id())).await?;
    control_plane::await_others(run, node, aspects.contains(&Aspect::Etcd)).await?;

    agent
        .call(Checkpoint {
            change: CHANGE,
            paths: replaced_paths(diff, &aspects),
        })
        .await?;
    control_plane::forget_settings(run, node, &aspects).await?;

    let Err(error) = go_forward(run, diff, &aspects).await else {
        // In this order, since the next run takes an unreleased change back.
        release().await?;
        return join::note_settings(run, node, &Overlay::wanted(run.desired)).await;
    };
    let noted = &node.facts().receipt.settings;
    // Otherwise the manifests that it goes back to may have these settings too.
    let has_former = !was_upgraded && aspects.iter().all(|it| noted.contains_key(it.name()));
    let components = Vec::from_iter(aspects.iter().filter_map(|it| it.component()));
    let undo = async {
        // One that crashes is started again by the kubelet, and ending it would only lengthen that wait.
        let running = agent.call(ReadVitals {}).await?.components;
        let mut tried = Vec::new();
        for &component in &components {
            tried.push(manifest(run, node, component).await?);
        }
        roll_back().await?;
        for (&component, tried) in components.iter().zip(tried) {
            let mut former = Value::Null;
            // The kubelet restarts it only for another manifest, and it has read the files that were taken back.
            if running.contains(component)
                && diff.drifted(PartKind::MountedFiles).is_some()
                && manifest(run, node, component).await? == tried
            {
                former = running_container(run, node, component).await;
                restart(run, node, component).await?;
            }
            await_component(run, node, component, &former).await?;
        }
        if has_former {
            agent
                .call(NoteSettings {
                    settings: noted.clone(),
                })
                .await?;
        }
        release().await?;
        // Its kubelet has been without an API server, perhaps for long enough to count as lost.
        if node.object.is_some_and(|it| it.is_ready()) {
            await_ready(run, node).await?;
        }
        scheduling::regain(run, diff, &electing(&aspects), has_former).await
    };
    let outcome = match has_former {
        true => "it went back to its former settings",
        false => {
            "it went back to its former manifests, which an earlier step may have given these settings; the next run sets them again"
        }
    };
    Err(probe::roll_back_and_probe(run, diff, error, outcome, undo).await)
}

/// Gives a control plane that resumes its join the settings that the cluster has got since it was prepared.
pub async fn catch_up(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let applied = run.record.borrow().applied.clone();
    let aspects = change::aspects_behind(run.desired, node, &applied);
    if !node.is_prepared() || aspects.is_empty() {
        return Ok(());
    }
    control_plane::forget_settings(run, node, &aspects).await?;
    // etcd's manifest is written as it joins.
    let components = aspects.iter().filter(|&&it| it != Aspect::Etcd);
    let mut former = Vec::new();
    for component in components.filter_map(|it| it.component()) {
        former.push((component, manifest(run, node, component).await?));
    }
    for &(stem, _) in aspects.iter().flat_map(|&it| it.certificates()) {
        discard_certificate(run, node, stem).await?;
    }
    join::prepare_again(run, node).await?;
    let running = run.agent(node).call(ReadVitals {}).await?.components;
    for (component, former) in former {
        if running.contains(component) && manifest(run, node, component).await? == former {
            restart(run, node, component).await?;
        }
    }
    join::note_settings(run, node, &applied).await
}

async fn discard_certificate(run: &ApplyContext<'_>, node: &Node<'_>, stem: &str) -> Result<()> {
    let leftover = Leftover::Certificate(stem.into());
    run.agent(node).call(Discard { leftover }).await
}

fn electing(aspects: &[Aspect]) -> Vec<&'static str> {
    aspects.iter().filter_map(|it| it.electing()).collect()
}

async fn restart(run: &ApplyContext<'_>, node: &Node<'_>, component: &str) -> Result<()> {
    let names = vec![component.to_owned()];
    run.agent(node).call(RestartComponents { names }).await
}

async fn running_container(run: &ApplyContext<'_>, node: &Node<'_>, component: &str) -> Value {
    container(&mirror(run, node, component).await.unwrap_or_default())
}

async fn go_forward(run: &ApplyContext<'_>, diff: &NodeDiff<'_>, aspects: &[Aspect]) -> Result<()> {
    let node = diff.node;
    let config = kbundle_planner::render::kubeadm::reconfigure(
        run.desired,
        node,
        cluster_config(run, Change::of(run.desired, diff).control_plane)?,
        &run.desired.lock.kubernetes,
    );
    let is_staged = Change::of(run.desired, diff).programs;
    let phase = async |group, name| {
        let arguments = ["init", "phase", group, name];
        match is_staged {
            true => kubeadm::run_staged(run, diff, &arguments, config.clone()).await,
            false => kubeadm::run(run, node, &arguments, config.clone()).await,
        }
    };
    run.configure(diff, PartKind::MountedFiles).await?;
    for &aspect in aspects {
        for &(stem, name) in aspect.certificates() {
            discard_certificate(run, node, stem).await?;
            phase("certs", name).await?;
        }
        let Some(component) = aspect.component() else {
            continue;
        };
        let former_manifest = manifest(run, node, component).await?;
        let former_container = running_container(run, node, component).await;
        match component.strip_prefix("kube-") {
            Some(name) => phase("control-plane", name).await?,
            None => phase("etcd", "local").await?,
        };
        if manifest(run, node, component).await? == former_manifest {
            restart(run, node, component).await?;
        }
        await_component(run, node, component, &former_container).await?;
    }
    control_plane::restrict(run, node).await?;
    if aspects.contains(&Aspect::ApiServer) {
        control_plane::check_reads_secrets(run, node).await?;
    }
    scheduling::verify_change(run, diff, &electing(aspects)).await?;
    probe::verify_change(run, diff, CHANGE).await
}

async fn manifest(run: &ApplyContext<'_>, node: &Node<'_>, component: &str) -> Result<Value> {
    let text = run
        .agent(node)
        .call(ReadFile {
            path: paths::manifest(component),
        })
        .await?;
    text.map_or(Ok(Value::Null), |text| {
        kbundle_manifests::yaml::value(text.expose())
            .with_context(|| format!("reading {component}'s manifest"))
    })
}

async fn mirror(run: &ApplyContext<'_>, node: &Node<'_>, component: &str) -> Result<Value> {
    run.api.get(&mirror_path(node, component)).await
}

fn mirror_path(node: &Node, component: &str) -> path::ApiPath {
    path::system::<Pod>().named(format!("{component}-{}", node.name))
}

fn container(pod: &Value) -> Value {
    pod["status"]["containerStatuses"][0]["containerID"].clone()
}

/// Until a container other than `former` is ready with the manifest's command. The API may be away meanwhile.
async fn await_component(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    component: &str,
    former: &Value,
) -> Result<()> {
    let command = |pod: &Value| pod["spec"]["containers"][0]["command"].clone();
    let wanted = command(&manifest(run, node, component).await?);
    let watched = [mirror_path(node, component)];
    let ready = watch::until(
        run.api,
        &watched,
        run.desired.inventory.upgrade.return_timeout,
        async || {
            run.agent(node).check_connected()?;
            Ok(match mirror(run, node, component).await {
                Err(error) => Err(format!("{error:#}")),
                Ok(pod) if command(&pod) != wanted || container(&pod) == *former => {
                    Err(format!("{component} has not started again"))
                }
                Ok(pod) => is_ready(&pod).then_some(()).ok_or_else(|| trouble(&pod)),
            })
        },
    );
    if let Err(error) = ready.await {
        let logs = run.agent(node).pod_logs(&[component]).await;
        return Err(reword(error, |text| {
            format!("{text}\n{}", crate::steps::logs::last_lines(&logs))
        }));
    }
    run.api.await_own(control_plane::own_endpoint(node)?).await
}
