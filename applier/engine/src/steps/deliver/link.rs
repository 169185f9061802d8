//! The operator's link: whose turn it is, and whether it is so slow that a relay would help.

use std::{
    cell::{Cell, OnceCell},
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use kbundle_planner::{diff::NodeDiff, text::megabytes};
use tokio::sync::{Semaphore, SemaphorePermit};

/// Hosts that get packs at once. It bounds the operator's memory.
const TURNS: u32 = 16;
/// How long the link is watched before it is judged.
const SAMPLE: Duration = Duration::from_secs(3);
/// Bytes a second. Above this, hosts may be no better connected to each other.
const SLOW: f64 = 40e6;
const SECONDS_WORTH_SAVING: f64 = 15.0;

pub struct Link {
    turns: Semaphore,
    began: OnceCell<Instant>,
    sent: Cell<u64>,
    /// The bytes that a relay would spare the link, until the link has been judged.
    repeated: Cell<Option<u64>>,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            turns: Semaphore::new(TURNS as usize),
            began: OnceCell::new(),
            sent: Cell::new(0),
            repeated: Cell::new(None),
        }
    }
}

impl Link {
    /// One that carries every host's packs.
    pub fn carrying(diffs: &[&NodeDiff]) -> Self {
        let mut seen = BTreeSet::new();
        let packs = diffs.iter().flat_map(|diff| &diff.packs);
        let repeated = packs
            .filter(|pack| !seen.insert(pack.compressed))
            .map(|pack| pack.compressed.size)
            .sum();
        Self {
            repeated: Cell::new(Some(repeated)),
            ..Self::default()
        }
    }

    pub async fn turn(&self, alone: bool) -> Result<SemaphorePermit<'_>> {
        let turn = self
            .turns
            .acquire_many(if alone { TURNS } else { 1 })
            .await?;
        self.began.get_or_init(Instant::now);
        Ok(turn)
    }

    /// Counts bytes that a host has confirmed. It gives advice at most once, while that can still be taken.
    pub fn count(&self, bytes: u64) -> Option<String> {
        self.sent.set(self.sent.get() + bytes);
        let elapsed = self.began.get()?.elapsed();
        if elapsed < SAMPLE {
            return None;
        }
        advice(
            self.repeated.take()?,
            self.sent.get() as f64 / elapsed.as_secs_f64(),
        )
    }
}

fn advice(repeated: u64, rate: f64) -> Option<String> {
    let saved = repeated as f64 / rate;
    (rate < SLOW && saved > SECONDS_WORTH_SAVING).then(|| {
        format!(
            "The link to the hosts carries about {:.0} Mbit/s. With --relay, hosts would pass {} on to each other, \
             and spare it about {saved:.0} s",
            rate * 8e-6,
            megabytes(repeated)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relay_is_advised_only_where_a_slow_link_repeats_much() {
        let said = advice(500_000_000, 12.5e6).unwrap();
        assert!(
            said.contains("100 Mbit/s") && said.contains("40 s"),
            "{said}"
        );
        assert_eq!(advice(50_000_000_000, 110e6), None);
        assert_eq!(advice(10_000_000, 12.5e6), None);
        assert_eq!(advice(0, 1e3), None);
    }
}
