//! Gives a member new files, or new settings for its kubelet or containerd, and takes back what it does not work with.

use anyhow::{Context, Result};
use kbundle_planner::{diff::NodeDiff, plan::apply::is_guarded};
use kbundle_protocol::{Checkpoint, Configure, Part, PlaceFiles, Release, Rollback, Unfinished};

use super::checkpoint;
use crate::steps::{
    context::{ApplyContext, time_for},
    nodes, probe,
};

pub async fn service<'a>(
    run: &ApplyContext<'a>,
    diff: &NodeDiff<'a>,
    part: &Part,
    change: Unfinished,
) -> Result<()> {
    let (node, agent) = (diff.node, run.agent(diff.node));
    let paths = part.files.iter().map(|file| file.path.clone()).collect();
    agent.call(Checkpoint { change, paths }).await?;
    let forward = async {
        agent.call(Configure { part: part.clone() }).await?;
        nodes::await_return(run, node, None).await?;
        probe::verify_change(run, diff, change).await
    };
    let Err(error) = forward.await else {
        return agent.call(Release { change }).await;
    };
    let undo = async {
        let units = Vec::from_iter(part.service.iter().map(|service| service.unit.clone()));
        agent.call(Rollback { change, units }).await?;
        nodes::await_return(run, node, None).await?;
        agent.call(Release { change }).await
    };
    let outcome = "it went back to its former settings";
    Err(probe::roll_back_and_probe(run, diff, error, outcome, undo).await)
        .context("no other node was restarted after this one")
}

/// Writes the bundle's files. On a member that works, [`verify_files`] follows.
pub async fn place_files(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let (node, files) = (diff.node, diff.artifacts.extras.files.clone());
    if is_guarded(run.desired, node, Unfinished::Files) {
        let paths = diff.findings.changed_files.clone();
        run.agent(node)
            .send(
                Checkpoint {
                    change: Unfinished::Files,
                    paths,
                },
                &[],
                time_for(diff),
            )
            .await?;
    }
    run.agent(node)
        .send(PlaceFiles { files }, &[], time_for(diff))
        .await
}

pub async fn verify_files<'a>(run: &ApplyContext<'a>, diff: &NodeDiff<'a>) -> Result<()> {
    let (agent, change) = (run.agent(diff.node), Unfinished::Files);
    let Err(error) = probe::verify_change(run, diff, change).await else {
        return agent.call(Release { change }).await;
    };
    let undo = checkpoint::restore(agent, change);
    Err(
        probe::roll_back_and_probe(run, diff, error, "it went back to its former files", undo)
            .await,
    )
}
