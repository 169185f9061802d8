//! Getting a lock's blobs into the store: from upstream, from disk, or from a bundle.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Artifact, Binary, Blob, Bundle, Image, Lock};
use kbundle_manifests::{Source, manifest::Program};

use super::{download::Expected, image_source::ImageSource, local::Layouts, programs};
use crate::{
    builder::{Builder, concurrently},
    image_names::name_of,
};

impl Builder<'_> {
    /// Copies a bundle's blobs into the store, checking each. A patch counts if the store has its base.
    pub fn import(&self, bundle: &Bundle) -> Result<()> {
        self.import_some(bundle, |_| true)
    }

    pub(crate) fn import_some(
        &self,
        bundle: &Bundle,
        wanted: impl Fn(&Blob) -> bool + Sync,
    ) -> Result<()> {
        let task = self.observer.task(
            &format!("Reading {}", bundle.path().display()),
            Some(bundle.size()),
        );
        bundle.unpack_onto(
            |base| self.store.has(base).then(|| self.store.path(base.digest)),
            |blob| wanted(blob) && !self.store.has(*blob),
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
        let layouts = Layouts::default();
        concurrently(&Vec::from_iter(lacking), |&artifact| {
            match artifact {
                Artifact::Binary(binary) => self.fill_binary(manifest, binary),
                Artifact::Image(image) => self.fill_image(manifest, &layouts, image, &missing),
                _ => self.fill_pins(manifest, artifact),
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
        let download = self.fetch_url_or_file(
            manifest,
            &binary.source,
            Expected::Pinned(binary.blob()),
            &binary.name,
        )?;
        self.check_files(program, binary, download)
    }

    /// A lock that was edited or badly merged must not ship one program under another's digest.
    pub(crate) fn check_binaries(&self, lock: &Lock) -> Result<()> {
        concurrently(&Vec::from_iter(&lock.binaries), |&binary| {
            let Some(program) = Program::named(&binary.name) else {
                return Ok(());
            };
            let is_upstreams =
                binary.source == programs::release(program, &binary.version, binary.platform).url;
            if is_upstreams && (program.is_kubernetes() || program == Program::Runc) {
                let is_the_download = binary.files.iter().all(|file| file.blob() == binary.blob());
                ensure!(
                    is_the_download,
                    "the lock pins another file for {program} than its download; {REPAIR}"
                );
            } else if !programs::is_known(self.store, program, binary)
                && self.store.has(binary.blob())
            {
                self.check_files(program, binary, binary.blob())?;
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Also puts the files into the store.
    fn check_files(&self, program: Program, binary: &Binary, download: Blob) -> Result<()> {
        let held = programs::unpack(self.store, program, binary.platform, download)?;
        for file in &binary.files {
            ensure!(
                held.contains(file),
                "the lock pins a {} that its download does not hold; {REPAIR}",
                file.path
            );
        }
        Ok(())
    }

    fn fill_image(
        &self,
        manifest: &Source,
        layouts: &Layouts,
        image: &Image,
        missing: &BTreeSet<Blob>,
    ) -> Result<()> {
        let source = ImageSource::open(
            self,
            manifest,
            layouts,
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
