//! Copies blobs from other hosts' stores, through the operator's connections. The receiver checks each.

use std::collections::VecDeque;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_bundles::Blob;
use kbundle_planner::{diff::NodeDiff, model::HostId, plan::StepId};
use kbundle_protocol::{ReadPiece, WritePiece};

use crate::{
    operator::Event,
    runner::Delivered,
    steps::context::ApplyContext,
    transport::{Agent, pieces},
};

pub async fn all(
    run: &ApplyContext<'_>,
    step: StepId,
    diff: &NodeDiff<'_>,
    copies: &[(Blob, Vec<HostId>)],
    delivered: &mut Delivered,
) -> Result<()> {
    if copies.is_empty() {
        return Ok(());
    }
    let _turn = run.delivery.link.turn(false).await?;
    let (to, total, mut done) = (
        run.agent(diff.node),
        copies.iter().map(|(blob, _)| blob.size).sum(),
        0,
    );
    for (blob, holders) in copies {
        let arrived = diff
            .findings
            .missing_blobs
            .get(&blob.digest)
            .copied()
            .unwrap_or(0);
        let show = |bytes| {
            run.operator.show(Event::Sent {
                step,
                bytes: done + bytes,
                total,
            })
        };
        // What had arrived before may be the damaged part, so the first holder then gets a second try.
        let resumed = holders
            .first()
            .filter(|_| arrived > 0)
            .map(|host| (host, arrived));
        let mut outcome = Err(anyhow!("no host has it"));
        for (&host, start) in resumed
            .into_iter()
            .chain(holders.iter().map(|host| (host, 0)))
        {
            let name = run.fleet.hosts[host].name(run.desired.inventory);
            outcome = one(run.fleet.agent(host), to, *blob, start, show)
                .await
                .with_context(|| format!("copying {} from {name}", blob.digest));
            if outcome.is_ok() {
                delivered.ssh_bytes += blob.size - start;
                if !delivered.sources.contains(&name) {
                    delivered.sources.push(name);
                }
                break;
            }
        }
        outcome?;
        done += blob.size;
    }
    Ok(())
}

async fn one(from: &Agent, to: &Agent, blob: Blob, start: u64, show: impl Fn(u64)) -> Result<()> {
    let mut offsets = (start..blob.size.max(1)).step_by(pieces::SIZE as usize);
    let (mut reads, mut writes) = (VecDeque::new(), VecDeque::new());
    loop {
        for offset in offsets.by_ref().take(pieces::WINDOW - reads.len()) {
            reads.push_back((
                offset,
                from.send(
                    ReadPiece {
                        blob,
                        offset,
                        length: pieces::SIZE,
                    },
                    &[],
                    pieces::TIME_LIMIT,
                ),
            ));
        }
        if let Some((offset, read)) = reads.pop_front() {
            let bytes = BASE64_STANDARD.decode(read.await?)?;
            writes.push_back(to.send(WritePiece { blob, offset }, &bytes, pieces::TIME_LIMIT));
            show(offset + bytes.len() as u64);
        }
        if reads.is_empty() || writes.len() == pieces::WINDOW {
            match writes.pop_front() {
                Some(write) => write.await?,
                None => return Ok(()),
            }
        }
    }
}
