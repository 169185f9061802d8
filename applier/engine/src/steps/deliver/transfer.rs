//! One host's packs, in order and from where an earlier transfer stopped. The host unpacks each as it arrives.

use std::{
    collections::{BTreeSet, VecDeque},
    io::Read,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{FutureExt, future::LocalBoxFuture};
use kbundle_bundles::{Blob, Bundle, Pack};
use kbundle_planner::{diff::NodeDiff, model::HostId, plan::StepId, text::megabytes};
use kbundle_protocol::{ClosePacks, FetchPack, OpenPacks, Unpack, WritePack};
use tokio::{sync::SemaphorePermit, time::timeout};

use super::{arrivals::Stage, relay::RelayHost};
use crate::{
    operator::Event,
    runner::Delivered,
    steps::context::{ApplyContext, time_for},
    transport::{Agent, pieces},
};

/// Small packs on their way, so that each does not cost a round trip.
const PACKS_AHEAD: usize = 64;
/// How often a host is asked how much it has had from another.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A source may rightly wait while others are served, but not while nobody is.
const STANDSTILL: Duration = Duration::from_secs(30);

/// A call about some bytes of a pack, which the host has not answered yet.
struct Pending<'a> {
    pack: &'a Pack,
    bytes: u64,
    answer: LocalBoxFuture<'static, Result<()>>,
}

fn bytes(calls: &VecDeque<Pending>) -> u64 {
    calls.iter().map(|call| call.bytes).sum()
}

pub struct Transfer<'a> {
    run: &'a ApplyContext<'a>,
    bundle: &'a Bundle,
    step: StepId,
    diff: &'a NodeDiff<'a>,
    agent: &'a Agent,
    delivered: &'a mut Delivered,
    turn: Option<SemaphorePermit<'a>>,
    waited: Duration,
    writes: VecDeque<Pending<'a>>,
    unpacks: VecDeque<Pending<'a>>,
    /// How many of the host's packs it has unpacked.
    unpacked: usize,
    arrived: u64,
    total: u64,
    failed_sources: BTreeSet<HostId>,
}

impl<'a> Transfer<'a> {
    pub fn new(
        run: &'a ApplyContext<'a>,
        bundle: &'a Bundle,
        step: StepId,
        diff: &'a NodeDiff<'a>,
        delivered: &'a mut Delivered,
    ) -> Self {
        Self {
            run,
            bundle,
            step,
            diff,
            agent: run.agent(diff.node),
            delivered,
            turn: None,
            waited: Duration::ZERO,
            writes: VecDeque::new(),
            unpacks: VecDeque::new(),
            unpacked: 0,
            arrived: 0,
            total: diff.packs.iter().map(|pack| pack.compressed.size).sum(),
            failed_sources: BTreeSet::new(),
        }
    }

    pub async fn complete(mut self) -> Result<()> {
        let began = Instant::now();
        let result = self.by_any_way().await;
        self.delivered.seconds = (began.elapsed() - self.waited).as_secs_f64();
        result
    }

    async fn by_any_way(&mut self) -> Result<()> {
        let (run, node) = (self.run, self.diff.node);
        // Every later step waits for the init node, so it has the link to itself.
        let is_init_node = run
            .desired
            .init_node()
            .is_some_and(|init_node| init_node.id() == node.id());
        if is_init_node && !run.delivery.staging {
            self.turn = Some(run.delivery.link.turn(true).await?);
        }
        let relayed = run.delivery.relay.includes(node);
        match self.attempt(relayed).await {
            // The fault may be a source's: it passes bytes on before it has checked them.
            Err(error) if relayed && self.agent.check_connected().is_ok() => {
                self.fall_back(format!("its first attempt failed: {error:#}"));
                self.agent.call(ClosePacks { suspect: true }).await?;
                // These fail now that their packs are closed, and must not meet the next attempt's.
                for call in self.writes.drain(..).chain(self.unpacks.drain(..)) {
                    call.answer.await.ok();
                }
                self.attempt(false).await
            }
            result => result,
        }
    }

    async fn attempt(&mut self, relayed: bool) -> Result<()> {
        let (run, diff) = (self.run, self.diff);
        let relay = &run.delivery.relay;
        let packs = &diff.packs[self.unpacked..];
        let blobs: Vec<_> = packs.iter().map(|pack| pack.compressed).collect();
        let mut sizes: Vec<_> = blobs.iter().map(|pack| pack.size).collect();
        self.arrived = self.total - sizes.iter().sum::<u64>();
        sizes.sort();
        // The disk check leaves room for the two largest.
        let room: u64 = sizes.iter().rev().take(2).sum();

        let held = self.agent.call(OpenPacks { packs: blobs }).await?;
        if relayed {
            relay.join(run.fleet, diff.node).await?;
        }
        for (&pack, mut held) in packs.iter().zip(held) {
            let Blob { digest, size } = pack.compressed;
            while self.unpacks.len() >= PACKS_AHEAD || bytes(&self.unpacks) + size > room {
                self.await_unpack().await?;
            }
            if held > 0 {
                let note = format!(
                    "Resuming pack {} on {} after {}",
                    digest.short(),
                    diff.node.name,
                    megabytes(held)
                );
                run.operator.show(Event::Note(&note));
            }
            self.advance(held);
            self.order_unpack(pack, relayed && relay.passes_on(diff.node, digest));
            if let Some(source) = relay.source(diff.node, digest)
                && relayed
                && held < size
                && !self.failed_sources.contains(&source.node.id())
            {
                held = self.fetch(pack, held, source).await?;
            }
            if held < size {
                self.send(pack, held).await?;
            }
        }
        self.leave_link().await?;
        while !self.unpacks.is_empty() {
            self.await_unpack().await?;
        }
        Ok(())
    }

    fn order_unpack(&mut self, pack: &'a Pack, pass_on: bool) {
        let blobs = pack.segments.iter().map(|segment| segment.blob.digest);
        let wanted = blobs
            .filter(|digest| self.diff.findings.missing_blobs.contains_key(digest))
            .collect();
        let unpack = Unpack {
            pack: pack.clone(),
            wanted,
            pass_on,
        };
        self.unpacks.push_back(Pending {
            pack,
            bytes: pack.compressed.size,
            answer: self
                .agent
                .send(unpack, &[], time_for(self.diff))
                .boxed_local(),
        });
    }

    async fn await_unpack(&mut self) -> Result<()> {
        if let Some(Pending { pack, answer, .. }) = self.unpacks.pop_front() {
            answer.await.with_context(|| self.about(pack))?;
            self.unpacked += 1;
        }
        Ok(())
    }

    /// Gives how much of the pack the host holds in the end, which is less than all if the source failed.
    async fn fetch(&mut self, pack: &Pack, mut held: u64, source: &RelayHost<'_>) -> Result<u64> {
        // The source may be waiting for this very turn.
        self.leave_link().await?;
        let (agent, blob, asked) = (self.agent, pack.compressed, Instant::now());
        let mut fetching = pin!(async {
            source.listening().await?;
            // The agent itself notices a stall.
            agent
                .call_at_length(FetchPack {
                    pack: blob,
                    from: source.address,
                })
                .await
        });
        loop {
            let outcome = timeout(POLL_INTERVAL, &mut fetching).await.ok();
            let now = match outcome {
                Some(Ok(())) => blob.size,
                _ => {
                    let held = agent.call(OpenPacks { packs: vec![blob] }).await?;
                    *held
                        .first()
                        .ok_or_else(|| anyhow!("the host did not say what it holds"))?
                }
            };
            let more = now.saturating_sub(held);
            held = now;
            self.advance(more);
            self.delivered.relay_bytes += more;
            let name = source.node.name.to_string();
            if more > 0 && !self.delivered.sources.contains(&name) {
                self.delivered.sources.push(name.clone());
            }
            match outcome {
                None => {
                    let since = self
                        .run
                        .delivery
                        .last_arrival
                        .get()
                        .map_or(asked, |last| last.max(asked));
                    ensure!(
                        since.elapsed() < STANDSTILL,
                        "{name} had nothing to pass on for {} seconds",
                        STANDSTILL.as_secs()
                    );
                    continue;
                }
                Some(Ok(())) => {}
                Some(Err(error)) => {
                    self.failed_sources.insert(source.node.id());
                    self.fall_back(format!("the relay from {name} failed: {error:#}"));
                }
            }
            return Ok(held);
        }
    }

    fn fall_back(&mut self, cause: String) {
        if self.delivered.fallback.is_none() {
            self.run
                .delivery
                .relay
                .warn(self.run.operator, self.diff.node, &cause);
            self.delivered.fallback = Some(cause);
        }
    }

    /// Unlike that of [`pieces::transfer`], its window stays open from one pack to the next, so that small packs leave no gaps.
    async fn send(&mut self, pack: &'a Pack, mut offset: u64) -> Result<()> {
        let (run, blob) = (self.run, pack.compressed);
        if self.turn.is_none() {
            let asked = Instant::now();
            self.turn = Some(run.delivery.link.turn(false).await?);
            self.waited += asked.elapsed();
        }
        let mut reader = self.bundle.pack_reader(pack, offset)?;
        let mut chunk = Vec::new();
        while offset < blob.size {
            let bytes = pieces::SIZE.min(blob.size - offset);
            if chunk.len() != bytes as usize {
                chunk = vec![0; bytes as usize];
            }
            // Slow media must not hold up the other hosts' heartbeats.
            let read = tokio::task::spawn_blocking(move || {
                reader.read_exact(&mut chunk).map(|()| (reader, chunk))
            });
            (reader, chunk) = read
                .await?
                .context("reading the bundle")
                .with_context(|| self.about(pack))?;
            let answer = self
                .agent
                .send(WritePack { pack: blob, offset }, &chunk, pieces::TIME_LIMIT)
                .boxed_local();
            self.writes.push_back(Pending {
                pack,
                bytes,
                answer,
            });
            offset += bytes;
            self.await_writes(pieces::WINDOW as u64 * pieces::SIZE)
                .await?;
        }
        Ok(())
    }

    async fn await_writes(&mut self, window: u64) -> Result<()> {
        while (bytes(&self.writes) > window || self.writes.len() > 2 * PACKS_AHEAD)
            && let Some(Pending {
                pack,
                bytes,
                answer,
            }) = self.writes.pop_front()
        {
            answer.await.with_context(|| self.about(pack))?;
            self.advance(bytes);
            self.delivered.ssh_bytes += bytes;
            if let Some(advice) = self.run.delivery.link.count(bytes) {
                self.run.operator.show(Event::Note(&advice));
            }
        }
        Ok(())
    }

    async fn leave_link(&mut self) -> Result<()> {
        self.await_writes(0).await?;
        self.turn = None;
        Ok(())
    }

    fn advance(&mut self, more: u64) {
        self.arrived += more;
        if more > 0 {
            let (arrivals, host) = (&self.run.delivery.arrivals, self.diff.node.id());
            arrivals.advance(host, Stage::Receiving);
            self.run.delivery.last_arrival.set(Some(Instant::now()));
        }
        self.run.operator.show(Event::Sent {
            step: self.step,
            bytes: self.arrived,
            total: self.total,
        });
    }

    fn about(&self, pack: &Pack) -> String {
        format!(
            "pack {} ({})",
            pack.compressed.digest.short(),
            self.bundle.describe_pack(pack)
        )
    }
}
