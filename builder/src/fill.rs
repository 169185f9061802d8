//! Getting a lock's blobs into the store: from upstream, from disk, or from a bundle.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Artifact, Binary, Blob, Bundle, Image, Lock};
use kbundle_manifests::{Source, manifest::Program};

use crate::{
    Builder, concurrently, download::Expected, image_source::ImageSource, programs,
    resolve::name_of,
};

impl Builder<'_> {
    /// Copies a bundle's blobs into the store, checking each.
    pub fn import(&self, bundle: &Bundle) -> Result<()> {
        let task = self.observer.task(
            &format!("Reading {}", bundle.path().display()),
            Some(bundle.size()),
        );
        bundle.unpack(
            |blob| !self.store.has(*blob),
            |_| self.store.temporary(),
            |blob, file| self.store.keep(file, *blob),
            |bytes| task.advance(bytes),
        )?;
        Ok(())
    }

    /// Fetches those of the `needed` blobs that the store lacks. Local sources are relative to
    /// `manifest`.
    pub(crate) fn fill(
        &self,
        manifest: &Source,
        lock: &Lock,
        needed: &BTreeSet<Blob>,
    ) -> Result<()> {
        let present = concurrently(&Vec::from_iter(needed), |blob| Ok(self.store.has(**blob)))?;
        let missing = needed.iter().zip(present).filter(|(_, present)| !present);
        let missing: BTreeSet<_> = missing.map(|(blob, _)| *blob).collect();
        let lacking = lock
            .artifacts()
            .filter(|it| it.blobs().iter().any(|blob| missing.contains(blob)));
        concurrently(&Vec::from_iter(lacking), |&artifact| {
            match artifact {
                Artifact::Binary(binary) => self.fill_binary(manifest, binary),
                Artifact::Image(image) => self.fill_image(manifest, image, &missing),
            }
            .with_context(|| artifact.to_string())
        })?;
        Ok(())
    }

    pub(crate) fn fill_binary(&self, manifest: &Source, binary: &Binary) -> Result<()> {
        if binary.files.iter().all(|file| self.store.has(file.blob())) {
            return Ok(());
        }
        let program =
            Program::named(&binary.name).context("this kbundle does not know that program")?;
        let download = self.obtain(
            manifest,
            &binary.source,
            Expected::Pinned(binary.blob()),
            &binary.name,
        )?;
        programs::unpack(self.store, program, binary.platform, download)?;
        for file in &binary.files {
            ensure!(
                self.store.has(file.blob()),
                "the lock pins a {} that its download does not hold; {REPAIR}",
                file.path
            );
        }
        Ok(())
    }

    fn fill_image(&self, manifest: &Source, image: &Image, missing: &BTreeSet<Blob>) -> Result<()> {
        let source = ImageSource::open(
            self,
            manifest,
            name_of(image),
            image.from.as_deref(),
            image.platform,
        )?;
        for document in image.documents().filter(|it| missing.contains(&it.blob())) {
            match *document == image.config {
                true => source.config(document)?,
                false => source.manifest(document)?,
            };
        }
        for (layer, carried) in image.layers.iter().zip(image.carried_layers()) {
            if !missing.contains(&carried.blob()) {
                continue;
            }
            if image.original_layers {
                source.original_layer(&layer.upstream)?;
            } else {
                let plain = source.plain_layer(&layer.upstream, layer.plain.digest)?;
                ensure!(
                    plain == layer.plain,
                    "the lock pins {}, but the layer is {plain}; {REPAIR}",
                    layer.plain
                );
            }
        }
        Ok(())
    }
}

pub const REPAIR: &str = "restore the lock, or run `kbundle lock --update`";
