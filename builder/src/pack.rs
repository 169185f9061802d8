//! From a lock to a bundle.

use std::{
    collections::BTreeSet,
    fs,
    io::{Seek, SeekFrom},
    num::NonZeroU64,
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use kbundle_bundles::{
    Artifact, Blob, Bundle, Digest, Level, Lock, Output, Pack, PackPlan, Platform, Recipe, Segment,
    Written, for_each_window, write_bundle,
};
use kbundle_manifests::Source;

use crate::{
    builder::{Builder, concurrently},
    fetch::fill::REPAIR,
    net::Network,
    progress::{Observer, Task},
    store::Store,
};

pub struct BuildOptions<'a> {
    pub output: &'a Path,
    pub level: Level,
    pub split: Option<NonZeroU64>,
    /// Makes a delta: what this bundle's contents list is left out.
    pub since: Option<&'a Bundle>,
}

pub struct Built {
    pub id: Digest,
    pub written: Written,
}

impl BuildOptions<'_> {
    /// Lets an output that can't be written fail before the work rather than after it.
    pub fn check_output(&self) -> Result<()> {
        self.create().map(drop)
    }

    fn create(&self) -> Result<Output> {
        Output::create(self.output, self.split).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("can't write {}", self.output.display())
    }
}

impl Builder<'_> {
    /// Local sources are relative to `manifest`.
    pub fn build(&self, manifest: &Source, lock: &Lock, options: &BuildOptions) -> Result<Built> {
        self.check_binaries(lock)?;
        self.assemble(lock, options, |needed| self.fill(manifest, lock, needed))
    }

    /// `fill` must get the blobs that it is given into the store.
    pub(crate) fn assemble(
        &self,
        lock: &Lock,
        options: &BuildOptions,
        fill: impl FnOnce(&BTreeSet<Blob>) -> Result<()>,
    ) -> Result<Built> {
        let recipe = Recipe::of(lock, options.level).map_err(anyhow::Error::msg)?;
        let omitted = options
            .since
            .map(|base| omitted(lock, base.lock()))
            .unwrap_or_default();
        let plans = recipe.plan(lock, &omitted);
        let cached = concurrently(&plans, |plan| Ok(self.store.find_pack(plan)))?;
        let mut uncached: Vec<_> = (plans.iter().zip(&cached))
            .filter_map(|(plan, pack)| pack.is_none().then_some(plan))
            .collect();
        self.observer.detail(&format!(
            "{} of {} packs are cached",
            plans.len() - uncached.len(),
            plans.len()
        ));

        if !uncached.is_empty() {
            let segments = uncached.iter().flat_map(|plan| &plan.segments);
            let needed = segments.map(|segment| segment.blob).collect();
            fill(&needed)?;
            self.check_documents(lock, &needed)?;
            // The longest first, so that the rest fill the other cores meanwhile.
            uncached.sort_by_key(|plan| std::cmp::Reverse(plan.plain_size()));
            let total = uncached.iter().map(|plan| plan.plain_size()).sum();
            let task = self.observer.task("Packing", Some(total));
            for_each_window(&uncached, |plan| self.compress(plan, &*task))
                .context("packing into the store")?;
        }

        let packs = plans.iter().map(|plan| self.store.find_pack(plan));
        let packs: Vec<Pack> = packs
            .collect::<Option<_>>()
            .context("a pack vanished from the store")?;
        let mut output = options.create()?;
        let (base, open) = (options.since.map(Bundle::id), |pack: &Pack| {
            self.store.reader(pack.compressed.digest)
        });
        let write = || -> Result<Built> {
            let id = write_bundle(lock, options.level, base, packs, open, &mut output)?;
            Ok(Built {
                id,
                written: output.commit()?,
            })
        };
        write().with_context(|| options.cannot_write())
    }

    /// An edited lock would otherwise give a bundle that `verify` refuses.
    fn check_documents(&self, lock: &Lock, stored: &BTreeSet<Blob>) -> Result<()> {
        for image in &lock.images {
            for document in image.documents().filter(|it| stored.contains(&it.blob())) {
                let bytes = fs::read(self.store.path(document.digest))?;
                (image.check_document(document.digest, &bytes)).map_err(|problem| {
                    anyhow!(
                        "the lock is wrong about {}: {problem}; {REPAIR}",
                        image.name()
                    )
                })?;
            }
        }
        Ok(())
    }

    fn compress(&self, plan: &PackPlan, task: &dyn Task) -> Result<()> {
        let _claim = self.store.claim(plan.key())?;
        if self.store.find_pack(plan).is_some() {
            task.advance(plan.plain_size());
            return Ok(());
        }
        let open = |segment: &Segment| {
            let mut file = self.store.reader(segment.blob.digest)?;
            file.seek(SeekFrom::Start(segment.offset)).map(|_| file)
        };
        let mut file = self.store.temporary()?;
        let pack = plan.compress(open, &mut file, |bytes| task.advance(bytes))?;
        Ok(self.store.keep_pack(plan, &pack, file)?)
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

/// Restores the full bundle of `lock` from a base and its deltas, byte for byte.
pub fn merge(
    lock: &Lock,
    chain: &[Bundle],
    options: &BuildOptions,
    observer: &dyn Observer,
) -> Result<Built> {
    options.check_output()?;
    // Beside the output, where there is room for things of this size.
    let directory = std::path::absolute(options.output)?.with_file_name("");
    let scratch = tempfile::Builder::new()
        .prefix(".kbundle-")
        .tempdir_in(directory)?;
    let (store, network) = (&Store::open(scratch.path())?, &Network::offline(observer));
    let builder = Builder {
        store,
        network,
        observer,
    };
    builder.assemble(lock, options, |needed| {
        chain
            .iter()
            .rev()
            .try_for_each(|bundle| builder.import(bundle))?;
        for blob in needed {
            ensure!(
                store.has(*blob),
                "none of these bundles holds {}",
                blob.digest
            );
        }
        Ok(())
    })
}
