//! Sends a host the packs that it lacks, from where an earlier transfer stopped.

use std::{collections::VecDeque, io::Read, time::Duration};

use anyhow::{Context, Result};
use kbundle_bundles::{Bundle, Pack};
use kbundle_protocol::{OpenPack, Unpack, WritePack};

use super::{Run, time_for};
use crate::{Event, access::Agent, steps::StepId, survey::Surveyed};

const CHUNK: u64 = 512 << 10;
/// Chunks on their way. That fills OpenSSH's own window, and bounds memory.
const WINDOW: usize = 6;
const CHUNK_TIME: Duration = Duration::from_secs(600);

pub async fn deliver(
    run: &Run<'_>,
    bundle: &Bundle,
    step: StepId,
    host: &Surveyed<'_>,
) -> Result<()> {
    let agent = run.agent(host.node);
    let total = host.packs.iter().map(|pack| pack.compressed.size).sum();
    let mut bytes = 0;
    let mut progress = |more: u64| {
        bytes += more;
        run.operator.show(Event::Sent { step, bytes, total });
    };
    let about = |pack: &Pack| {
        format!(
            "pack {} ({})",
            pack.compressed.digest.short(),
            bundle.describe_pack(pack)
        )
    };
    // The host unpacks one pack while the next arrives.
    let mut unpacking = None;
    for &pack in &host.packs {
        send(run, bundle, agent, pack, &mut progress)
            .await
            .with_context(|| about(pack))?;
        if let Some(previous) = unpacking.take() {
            let () = previous.await?;
        }
        let is_wanted = |segment: &&kbundle_bundles::Segment| {
            host.findings
                .missing_blobs
                .contains_key(&segment.blob.digest)
        };
        let wanted = pack
            .segments
            .iter()
            .filter(is_wanted)
            .map(|segment| segment.blob.digest)
            .collect();
        let unpacked = agent.send(
            Unpack {
                pack: pack.clone(),
                wanted,
            },
            &[],
            time_for(host),
        );
        unpacking = Some(async move { unpacked.await.with_context(|| about(pack)) });
    }
    match unpacking {
        Some(last) => last.await,
        None => Ok(()),
    }
}

async fn send(
    run: &Run<'_>,
    bundle: &Bundle,
    agent: &Agent,
    pack: &Pack,
    progress: &mut impl FnMut(u64),
) -> Result<()> {
    let blob = pack.compressed;
    let mut offset = agent.call(OpenPack { pack: blob }).await?;
    if offset > 0 {
        run.operator.show(Event::Note(&format!(
            "Resuming pack {} after {}",
            blob.digest.short(),
            crate::megabytes(offset)
        )));
    }
    progress(offset);
    let mut reader = bundle.pack_reader(pack, offset)?;
    let mut in_flight = VecDeque::new();
    while offset < blob.size {
        let length = CHUNK.min(blob.size - offset);
        // Slow media must not hold up the other hosts' heartbeats.
        let read = tokio::task::spawn_blocking(move || {
            let mut chunk = vec![0; length as usize];
            reader.read_exact(&mut chunk).map(|()| (reader, chunk))
        });
        let chunk;
        (reader, chunk) = read.await?.context("reading the bundle")?;
        in_flight.push_back((
            agent.send(WritePack { pack: blob, offset }, &chunk, CHUNK_TIME),
            length,
        ));
        offset += length;
        let keep = if offset < blob.size { WINDOW } else { 0 };
        while in_flight.len() > keep
            && let Some((written, length)) = in_flight.pop_front()
        {
            written.await?;
            progress(length);
        }
    }
    Ok(())
}
