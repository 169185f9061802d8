//! From a lock to a bundle.

use std::{collections::BTreeSet, fs, num::NonZeroU64, path::Path};

use anyhow::{Context, Result, anyhow};
use kbundle_bundles::{
    Blob, Bundle, Digest, Level, Lock, Output, Pack, PackPlan, Recipe, Written, for_each_window,
    write_bundle,
};
use kbundle_manifests::Source;

use crate::{
    builder::{Builder, concurrently},
    fetch::fill::REPAIR,
    progress::Task,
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
        fill: impl Fn(&BTreeSet<Blob>) -> Result<()>,
    ) -> Result<Built> {
        let recipe = Recipe::of(lock, options.level).map_err(anyhow::Error::msg)?;
        let packs = match options.since {
            None => self.packs(lock, &recipe.plan(lock, &BTreeSet::new()), &fill)?,
            Some(base) => self.delta_packs(recipe, lock, base, &fill)?,
        };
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

    /// Gets the packs into the store.
    pub(crate) fn packs(
        &self,
        lock: &Lock,
        plans: &[PackPlan],
        fill: impl Fn(&BTreeSet<Blob>) -> Result<()>,
    ) -> Result<Vec<Pack>> {
        let cached = concurrently(plans, |plan| Ok(self.store.find_pack(plan)))?;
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
        packs
            .collect::<Option<_>>()
            .context("a pack vanished from the store")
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
        let mut file = self.store.temporary()?;
        let open = |blob: Blob| self.store.reader(blob.digest);
        let pack = plan.compress(open, &mut file, |bytes| task.advance(bytes))?;
        if pack.reference.is_some() {
            self.try_patch(plan, &pack, file.reopen()?)?;
        }
        Ok(self.store.keep_pack(plan, &pack, file)?)
    }
}
