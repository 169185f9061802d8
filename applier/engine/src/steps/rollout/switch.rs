//! Switches a node to the bundle's programs, and back if it does not return.

use anyhow::Result;
use kbundle_bundles::Purpose;
use kbundle_planner::{
    diff::{NodeDiff, change::Change},
    model::{Runtime, RuntimeKind, facts_request::facts_request},
    render::artifacts,
};
use kbundle_protocol::{Import, Outdate, PartKind, Release, Rollback, Unfinished};

use super::{
    checkpoint::{self, SERVICES},
    control_plane, drain, static_pods,
};
use crate::steps::{context::ApplyContext, install, kubeadm, nodes, probe};

pub async fn switch(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (node, agent) = (diff.node, run.agent(diff.node));
    let release = || {
        agent.call(Release {
            change: Unfinished::Programs,
        })
    };
    drain::note_absence(run, node).await?;
    checkpoint::take(run, diff).await?;
    let Err(error) = go_forward(run, diff).await else {
        // The switch has brought the settings of any restart that was cut off.
        for change in SERVICES
            .into_iter()
            .filter_map(PartKind::restart)
            .filter(|&it| node.is_midway(it))
        {
            agent.call(Release { change }).await?;
        }
        return release().await;
    };
    let undo = async {
        roll_back(run, diff, Unfinished::Programs).await?;
        nodes::await_return(run, node, None).await?;
        release().await?;
        drain::return_to_service(run, node).await
    };
    Err(probe::roll_back_and_probe(
        run,
        diff,
        error,
        match node.is_control_plane() && Change::of(run.desired, diff).control_plane {
            true => "it went back to its former kubelet and runtime, and is in service again; its static pods stay at the new version",
            false => "it went back to its former programs and settings, and is in service again",
        },
        undo,
    )
    .await)
}

async fn go_forward(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (node, target) = (diff.node, &run.desired.lock.kubernetes);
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
        kubeadm::run_staged(run, diff, &arguments, String::new().into()).await?;
    }
    let parts = SERVICES
        .into_iter()
        .filter(|name| diff.restarts_on_switch(*name))
        .collect();
    run.agent(node).call(Outdate { parts }).await?;
    install::programs(run, diff).await?;
    restart_runtime(run, diff).await?;
    run.configure(diff, PartKind::Kubelet).await?;
    control_plane::restrict(run, node).await?;
    static_pods::await_switched(run, node).await?;
    probe::verify_change(run, diff, Unfinished::Programs).await
}

/// Restarts containerd with its new settings.
/// Another containerd may give its sandbox image another name, where an inherited configuration names none.
pub async fn restart_runtime(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (node, agent) = (diff.node, run.agent(diff.node));
    run.configure(diff, PartKind::Containerd).await?;
    let (RuntimeKind::Inherited, Some(mut set)) =
        (node.runtime.kind, diff.artifacts.images.clone())
    else {
        return Ok(());
    };
    let facts = agent
        .call(facts_request(node.config(), run.desired.inventory))
        .await?;
    let runtime = Runtime::as_member(node.config(), &facts, node.membership)
        .map_err(|problem| anyhow::anyhow!(problem.cause))?;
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
    diff: &NodeDiff<'_>,
    change: Unfinished,
) -> Result<()> {
    let units = SERVICES
        .into_iter()
        .filter(|name| diff.part(*name).is_some())
        .map(|name| format!("{name}.service"))
        .collect();
    run.agent(diff.node).call(Rollback { change, units }).await
}
