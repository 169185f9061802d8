//! What a delta leaves out, and what it patches.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
};

use anyhow::{Context, Result};
use kbundle_bundles::{Artifact, Blob, Bundle, Lock, Pack, PackPlan, Platform, Recipe};

use crate::builder::Builder;

impl Builder<'_> {
    pub(crate) fn delta_packs(
        &self,
        recipe: Recipe,
        lock: &Lock,
        base: &Bundle,
        fill: impl Fn(&BTreeSet<Blob>) -> Result<()>,
    ) -> Result<Vec<Pack>> {
        let omitted = omitted(lock, base.lock());
        let candidates = recipe.candidates(lock, base, &omitted);
        let earlier = candidates.earlier_blobs();
        if !earlier.is_empty() {
            fill(&candidates.new_blobs())?;
            self.import_some(base, |blob| earlier.contains(blob))?;
        }
        let patches = candidates.choose(|blob| self.store.reader(blob.digest))?;
        let [first, second] = recipe.delta_plans(lock, &omitted, &patches);
        let are_alike = first == second;
        let first = self.packs(lock, &first, &fill)?;
        if are_alike {
            return Ok(first);
        }
        let second = self.packs(lock, &second, &fill)?;
        let size = |packs: &[Pack]| packs.iter().map(|it| it.compressed.size).sum::<u64>();
        Ok(if size(&first) < size(&second) {
            first
        } else {
            second
        })
    }

    /// `verify` cannot decode a patch, so a wrong one would first show inside the air gap.
    pub(crate) fn try_patch(&self, plan: &PackPlan, pack: &Pack, compressed: File) -> Result<()> {
        let open = |blob: Blob| self.store.reader(blob.digest);
        let compared = pack.decode(compressed, &plan.prefix(open)?, |segment, decoded| {
            let mut original = open(segment.blob)?;
            original.seek(SeekFrom::Start(segment.offset))?;
            match Blob::of_reader(decoded)? == Blob::of_reader(original.take(segment.length))? {
                true => Ok(()),
                false => Err(io::Error::other("it gives other bytes")),
            }
        });
        compared.context(
            "a patch that was just made does not work; check this machine's memory and disk",
        )
    }
}

/// The blobs that every host which now needs them already had from `base`.
fn omitted(lock: &Lock, base: &Lock) -> BTreeSet<Blob> {
    let mut held = std::collections::HashMap::new();
    for artifact in base.artifacts() {
        for blob in artifact.blobs() {
            let audience = held
                .entry((blob, systems(artifact)))
                .or_insert_with(|| artifact.only().clone());
            *audience = artifact.only().union(audience);
        }
    }
    let mut omitted = base.blobs();
    for artifact in lock.artifacts() {
        for blob in artifact.blobs() {
            let audience = held.get(&(blob, systems(artifact)));
            if audience.is_none_or(|had| had.union(artifact.only()) != *had) {
                omitted.remove(&blob);
            }
        }
    }
    omitted
}

/// What decides, besides roles and groups, whether a host gets an artifact.
fn systems(artifact: Artifact<'_>) -> (Option<Platform>, Option<&str>) {
    match artifact {
        Artifact::Packages(set) => (Some(set.platform), Some(&set.distribution)),
        _ => (artifact.platform(), None),
    }
}
