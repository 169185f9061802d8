//! Has a host install programs, images and packages from its store.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kbundle_bundles::Blob;
use kbundle_planner::{
    diff::NodeDiff, model::Node, plan::apply::Action, render::artifacts::stale_names,
};
use kbundle_protocol::{
    HostImage, Import, Install, InstallPackages, Part, PartKind, Record, Repair, SetHostname,
    StageBinaries, TryPrograms, Untag,
};

use super::{
    context::{ApplyContext, time_for},
    deliver::Stage,
    nodes,
};
use crate::wait;

/// Fewer bytes of images are not worth an import of their own.
const BATCH: u64 = 64 << 20;

fn program_blobs(diff: &NodeDiff) -> impl Iterator<Item = Blob> {
    diff.artifacts.generation.files.iter().map(|it| it.blob())
}

/// Another bundle may have the very programs that the host runs.
pub fn title(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> &'static str {
    let receipt = &diff.node.facts().receipt;
    if receipt.generation != Some(diff.artifacts.generation.id()) {
        "install the programs"
    } else if receipt.bundle != Some(run.source.id) {
        "record the new bundle, whose programs it has already"
    } else {
        "update kbundle's agent and the links to the programs"
    }
}

/// Waits until the host has all programs. False if its delivery fails first.
pub async fn programs_arrive(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> bool {
    let (node, lacking) = (diff.node, &mut program_blobs(diff).collect());
    let arrivals = &run.delivery.arrivals;
    let stage = arrivals.follow(node.id(), run.agent(node), lacking, BTreeSet::is_empty);
    stage.await != Stage::Failed
}

pub async fn programs(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let install = Install {
        bundle: run.source.id,
        blobs: match run.delivery.arrivals.stage(diff.node.id()) {
            Stage::Complete => diff.artifacts.required_blobs(),
            _ => program_blobs(diff).collect(),
        },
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

/// While the delivery goes on, it imports the images that are whole, in batches.
pub async fn images(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let Some(all) = &diff.artifacts.images else {
        return Ok(());
    };
    let (agent, mut left) = (run.agent(diff.node), Vec::from_iter(&all.images));
    let mut lacking = BTreeSet::from_iter(left.iter().flat_map(|it| it.blobs()));
    let is_whole = |image: &HostImage, lacking: &BTreeSet<Blob>| {
        image.blobs().all(|it| !lacking.contains(&it))
    };
    loop {
        let is_batch = |lacking: &BTreeSet<Blob>| {
            let whole = left.iter().filter(|it| is_whole(it, lacking));
            whole
                .flat_map(|it| it.blobs())
                .map(|it| it.size)
                .sum::<u64>()
                >= BATCH
        };
        let arrivals = &run.delivery.arrivals;
        let stage = arrivals
            .follow(diff.node.id(), agent, &mut lacking, is_batch)
            .await;
        ensure!(stage != Stage::Failed, "not all of its images have arrived");
        let mut set = all.clone();
        if stage == Stage::Complete {
            let import = agent.send(Import { set }, &[], time_for(diff));
            return wait::because("containerd is unpacking the images", import).await;
        }
        set.images = left
            .extract_if(.., |it| is_whole(it, &lacking))
            .cloned()
            .collect();
        agent.send(Import { set }, &[], time_for(diff)).await?;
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
