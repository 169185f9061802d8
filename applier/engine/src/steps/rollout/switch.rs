//! Switches a node to the bundle's programs, and back if it does not return.

use std::path::PathBuf;

use anyhow::Result;
use kbundle_bundles::Purpose;
use kbundle_planner::{
    diff::NodeDiff,
    model::{Runtime, RuntimeKind, facts_request::facts_request},
    render::{self, artifacts},
};
use kbundle_protocol::{Checkpoint, Import, Outdate, Release, Rollback, Unfinished, paths};

use super::{control_plane, service};
use crate::steps::{context::ApplyContext, kubeadm, nodes, probe};

const SERVICES: [&str; 2] = [render::CONTAINERD, render::KUBELET];
/// What `kubeadm upgrade` rewrites for the new kubelet.
const KUBELET_FILES: [&str; 3] = [
    "/var/lib/kubelet/config.yaml",
    "/var/lib/kubelet/instance-config.yaml",
    "/var/lib/kubelet/kubeadm-flags.env",
];

/// All that decides which kubelet and runtime a node runs, and how.
pub fn replaced_paths(host: &NodeDiff) -> Vec<PathBuf> {
    let generation = &host.artifacts.generation;
    let plugins = generation
        .plugins()
        .filter(|(_, file)| host.findings.new_programs.contains(&file.path));
    let files = SERVICES
        .into_iter()
        .filter_map(|name| host.part(name))
        .flat_map(|part| &part.files);
    let mut paths = vec![PathBuf::from(paths::CURRENT)];
    paths.extend(KUBELET_FILES.map(PathBuf::from));
    paths.extend(generation.links().map(|(link, _)| link));
    paths.extend(plugins.map(|(path, _)| path));
    paths.extend(files.map(|file| file.path.clone()));
    paths
}

pub async fn checkpoint(run: &ApplyContext<'_>, host: &NodeDiff<'_>) -> Result<()> {
    run.agent(host.node)
        .call(Checkpoint {
            change: Unfinished::Programs,
            paths: replaced_paths(host),
        })
        .await
}

pub async fn switch(run: &ApplyContext<'_>, host: &NodeDiff<'_>) -> Result<()> {
    let (node, agent) = (host.node, run.agent(host.node));
    let release = || {
        agent.call(Release {
            change: Unfinished::Programs,
        })
    };
    service::note_absence(run, node).await?;
    checkpoint(run, host).await?;
    let Err(error) = go_forward(run, host).await else {
        // The switch has brought the settings of any restart that was cut off.
        for change in SERVICES
            .into_iter()
            .filter_map(render::restart_of)
            .filter(|&it| node.is_midway(it))
        {
            agent.call(Release { change }).await?;
        }
        return release().await;
    };
    let undo = async {
        roll_back(run, host, Unfinished::Programs).await?;
        nodes::await_return(run, node, None).await?;
        release().await?;
        service::give_back(run, node).await
    };
    Err(probe::take_back(
        run,
        host,
        error,
        "it went back to its former programs and settings, and is in service again",
        undo,
    )
    .await)
}

async fn go_forward(run: &ApplyContext<'_>, host: &NodeDiff<'_>) -> Result<()> {
    let (node, target) = (host.node, &run.desired.lock.kubernetes);
    // A control plane has had this with its own upgrade.
    if !node.is_control_plane()
        && node
            .object
            .is_none_or(|object| object.kubelet_version().as_ref() != Some(target))
    {
        let options = control_plane::options(run, node, false);
        let arguments: Vec<_> = ["upgrade", "node"]
            .into_iter()
            .chain(options.iter().map(String::as_str))
            .collect();
        kubeadm::run_staged(run, host, &arguments, String::new().into()).await?;
    }
    let parts = SERVICES
        .into_iter()
        .filter(|name| host.restarts_on_switch(name))
        .map(str::to_owned)
        .collect();
    run.agent(node).call(Outdate { parts }).await?;
    run.install(host).await?;
    restart_runtime(run, host).await?;
    run.configure(host, render::KUBELET).await?;
    control_plane::restrict(run, node).await?;
    nodes::await_return(run, node, Some(target)).await?;
    control_plane::await_static_pods(run, node).await?;
    probe::judge(run, host, Unfinished::Programs).await
}

/// Another containerd may give its sandbox image another name, where an inherited configuration names none.
pub async fn restart_runtime(run: &ApplyContext<'_>, host: &NodeDiff<'_>) -> Result<()> {
    let (node, agent) = (host.node, run.agent(host.node));
    run.configure(host, render::CONTAINERD).await?;
    let (RuntimeKind::Inherited, Some(mut set)) =
        (node.runtime.kind, host.artifacts.images.clone())
    else {
        return Ok(());
    };
    let facts = agent
        .call(facts_request(node.host, run.desired.inventory))
        .await?;
    let runtime =
        Runtime::of(node.host, &facts).map_err(|problem| anyhow::anyhow!(problem.cause))?;
    let pause = artifacts::image(run.desired, node, Purpose::Pause).map(|image| image.name());
    let pause = set
        .images
        .iter_mut()
        .find(|image| Some(image.name()) == pause.as_deref());
    if let Some((pause, alias)) = pause
        .zip(runtime.sandbox_alias)
        .filter(|(pause, alias)| !pause.names.contains(alias))
    {
        pause.names.push(alias);
        agent.call(Import { set }).await?;
    }
    Ok(())
}

pub async fn roll_back(
    run: &ApplyContext<'_>,
    host: &NodeDiff<'_>,
    change: Unfinished,
) -> Result<()> {
    let units = SERVICES
        .into_iter()
        .filter(|name| host.part(name).is_some())
        .map(|name| format!("{name}.service"))
        .collect();
    run.agent(host.node).call(Rollback { change, units }).await
}
