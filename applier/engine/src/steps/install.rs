//! Has a host install programs, images and packages from its store.

use anyhow::Result;
use kbundle_planner::{
    diff::NodeDiff, model::Node, plan::apply::Action, render::artifacts::stale_names,
};
use kbundle_protocol::{
    Import, Install, InstallPackages, Part, PartKind, Record, Repair, SetHostname, StageBinaries,
    TryPrograms, Untag,
};

use super::{
    context::{ApplyContext, time_for},
    nodes,
};

pub async fn programs(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let install = Install {
        bundle: run.source.id,
        blobs: diff.artifacts.required_blobs(),
        generation: diff.artifacts.generation.clone(),
    };
    run.agent(diff.node)
        .send(install, &[], time_for(diff))
        .await
}

/// Puts the new programs beside those in use, and starts each once.
pub async fn stage_binaries(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (agent, generation) = (run.agent(diff.node), diff.artifacts.generation.clone());
    let stage = StageBinaries {
        generation: generation.clone(),
    };
    agent.send(stage, &[], time_for(diff)).await?;
    agent
        .send(TryPrograms { generation }, &[], time_for(diff))
        .await
}

pub async fn images(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    match diff.artifacts.images.clone() {
        Some(set) => {
            run.agent(diff.node)
                .send(Import { set }, &[], time_for(diff))
                .await
        }
        None => Ok(()),
    }
}

pub async fn untag(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let names = stale_names(run.desired, diff.node, diff.runs_bundle);
    run.agent(diff.node)
        .call(Untag {
            socket: diff.node.runtime.socket.clone(),
            names,
        })
        .await
}

pub async fn packages(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    match diff.artifacts.extras.packages.clone() {
        Some(packages) => {
            run.agent(diff.node)
                .send(InstallPackages { packages }, &[], 3 * time_for(diff))
                .await
        }
        None => Ok(()),
    }
}

/// Replaces damaged programs, and waits for a working node that this `restarts`.
pub async fn repair(run: &ApplyContext<'_>, diff: &NodeDiff<'_>, restarts: bool) -> Result<()> {
    let repair = Repair {
        generation: diff.artifacts.generation.clone(),
        damage: diff.damage.clone(),
    };
    run.agent(diff.node)
        .send(repair, &[], time_for(diff))
        .await?;
    if restarts {
        nodes::await_restart(run, diff.node).await?;
    }
    Ok(())
}

pub async fn set_hostname(run: &ApplyContext<'_>, node: &Node<'_>) -> Result<()> {
    let name = node.name.to_string();
    run.agent(node).call(SetHostname { name }).await
}

/// Corrects a rebuilt receipt's list of inherited flags, before the kubelet's unit is written from it.
pub async fn settle_inherited_flags(
    run: &ApplyContext<'_>,
    node: &Node<'_>,
    action: Action<'_>,
) -> Result<()> {
    let writes_unit = matches!(
        action,
        Action::Switch
            | Action::Configure(Part {
                kind: PartKind::Kubelet,
                ..
            })
    );
    match node
        .rebuilt_membership()
        .filter(|it| writes_unit && it.adopted.is_some())
    {
        Some(membership) => run.agent(node).call(Record { membership }).await,
        None => Ok(()),
    }
}
