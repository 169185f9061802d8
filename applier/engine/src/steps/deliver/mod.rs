//! Gets each host the packs that it lacks: over SSH, or from another host.

mod arrivals;
mod copy;
mod link;
mod relay;
mod shared;
mod transfer;

use anyhow::Result;
pub use arrivals::Stage;
use kbundle_bundles::Bundle;
use kbundle_planner::{diff::NodeDiff, plan::StepId};
use kbundle_protocol::{KeepAgent, KeepContents};
use relay::close_unattended;
pub use shared::Delivery;
use transfer::Transfer;

use super::context::{ApplyContext, time_for};
use crate::runner::Delivered;

pub async fn deliver(run: &ApplyContext<'_>, step: StepId, diff: &NodeDiff<'_>) -> Result<()> {
    let mut delivered = Delivered {
        host: diff.node.name.to_string(),
        ..Delivered::default()
    };
    let result = receive(run, step, diff, &mut delivered).await;
    let stage = match result {
        Ok(()) => Stage::Complete,
        Err(_) => Stage::Failed,
    };
    run.delivery.arrivals.advance(diff.node.id(), stage);
    run.delivery.finished.borrow_mut().push((step, delivered));
    result
}

async fn receive(
    run: &ApplyContext<'_>,
    step: StepId,
    diff: &NodeDiff<'_>,
    delivered: &mut Delivered,
) -> Result<()> {
    let agent = run.agent(diff.node);
    let received = receive_packs(run, step, diff, delivered).await;
    if !diff.packs.is_empty() {
        if received.is_err() {
            // Those who take from it turn to SSH at once.
            close_unattended(agent);
        }
        run.delivery.relay.leave(run.fleet, diff.node);
    }
    received?;
    copy::all(run, step, diff, &diff.copies, delivered).await?;
    keep_contents(run, diff).await?;
    if run.delivery.staging {
        agent.call(KeepAgent {}).await?;
    }
    Ok(())
}

async fn receive_packs(
    run: &ApplyContext<'_>,
    step: StepId,
    diff: &NodeDiff<'_>,
    delivered: &mut Delivered,
) -> Result<()> {
    if diff.installs_early() && !run.delivery.staging && !diff.packs.is_empty() {
        // It may install before this delivery ends, and must then know which bundle that was.
        keep_contents(run, diff).await?;
    }
    copy::all(run, step, diff, &diff.patch_bases, delivered).await?;
    match run.source.media.filter(|_| !diff.packs.is_empty()) {
        Some(bundle) => {
            Transfer::new(run, bundle, step, diff, delivered)
                .complete()
                .await
        }
        None => Ok(()),
    }
}

async fn keep_contents(run: &ApplyContext<'_>, diff: &NodeDiff<'_>) -> Result<()> {
    let mut share = diff.artifacts.share();
    let patched = run.source.media.map(Bundle::patched).unwrap_or_default();
    let own = patched
        .iter()
        .filter(|(blob, _)| share.blobs.contains(&blob.digest));
    share.patch_bases = own.map(|(_, base)| base.digest).collect();
    let keep = KeepContents {
        bundle: run.source.id,
        share,
    };
    run.agent(diff.node)
        .send(keep, &run.source.contents, time_for(diff))
        .await
}
