//! Puts kbundle's programs and units in place of those that a node has, while its pods run on.

use anyhow::{Context, Result, ensure};
use kbundle_planner::{
    diff::NodeDiff, kube::Overlay, model::facts_request::facts_request, plan::adopt::SEALOS_POD,
    render::kubelet,
};
use kbundle_protocol::{Checkpoint, Displace, PartKind, Record, Release, Unfinished};

use super::{checkpoint, control_plane, switch, undo::roll_back_after};
use crate::steps::{context::ApplyContext, install, join, nodes};

const CHANGE: Unfinished = Unfinished::Adoption;

pub async fn take_over(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (node, agent) = (diff.node, run.agent(diff.node));
    if node.is_control_plane() {
        control_plane::await_others(run, node, false).await?;
    }
    let paths = [
        checkpoint::replaced_paths(diff),
        diff.part(PartKind::Mounts)
            .iter()
            .flat_map(|part| &part.files)
            .map(|file| file.path.clone())
            .collect(),
        vec![SEALOS_POD.into()],
    ]
    .concat();
    agent
        .call(Checkpoint {
            change: CHANGE,
            paths,
        })
        .await?;
    let release = || agent.call(Release { change: CHANGE });
    let Err(error) = go_forward(run, diff).await else {
        return release().await;
    };
    let undo = async {
        switch::roll_back(run, diff, CHANGE).await?;
        nodes::await_return(run, node, None).await?;
        release().await
    };
    Err(roll_back_after(error, "it went back to its own programs and units", undo).await)
}

async fn go_forward(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (node, agent) = (diff.node, run.agent(diff.node));
    let membership = node
        .membership
        .cloned()
        .context("it was not examined for adoption")?;
    agent.call(Record { membership }).await?;
    if node.is_control_plane() {
        // It runs with none of the inventory's settings. The next `apply` rolls those out.
        join::note_settings(run, node, &Overlay::default()).await?;
    }
    install::programs(run, diff).await?;
    run.configure(diff, PartKind::System).await?;
    install::images(run, diff).await?;
    switch::restart_runtime(run, diff).await?;
    for part in [PartKind::ImageRestore, PartKind::Kubelet] {
        run.configure(diff, part).await?;
    }
    nodes::await_return(run, node, Some(&run.desired.lock.kubernetes)).await?;
    let command = agent
        .call(facts_request(node.config(), run.desired.inventory))
        .await?
        .kubernetes
        .kubelet_command;
    ensure!(
        command
            .first()
            .is_some_and(|program| program == kubelet::PROGRAM)
            && command.iter().any(|flag| flag.ends_with(kubelet::DROP_INS)),
        "a drop-in replaces the command of kbundle's kubelet unit: see `systemctl cat kubelet`, and remove its ExecStart"
    );
    run.configure(diff, PartKind::ApiName).await?;
    run.configure(diff, PartKind::Mounts).await?;
    if diff.part(PartKind::Vip).is_some() {
        agent
            .call(Displace {
                path: SEALOS_POD.into(),
            })
            .await?;
        run.configure(diff, PartKind::Vip).await?;
        nodes::await_return(run, node, None).await?;
    }
    Ok(())
}
