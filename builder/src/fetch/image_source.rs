//! Fetching an image's documents and layers into the store, from a registry or from disk.

use std::{fs, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use kbundle_bundles::{Blob, Descriptor, Digest, Platform, limits, oci};
use kbundle_manifests::{
    Source,
    manifest::{ImageName, Location},
};
use serde::{Deserialize, de::IgnoredAny};

use super::{
    compression::decompressed,
    download::Expected,
    local::{Layouts, LocalImage},
};
use crate::{builder::Builder, net::Repository, progress::Tracked};

pub struct ImageSource<'a> {
    builder: &'a Builder<'a>,
    name: ImageName,
    origin: Origin<'a>,
}

enum Origin<'a> {
    Registry(Repository<'a>),
    Local(LocalImage, String),
}

impl<'a> ImageSource<'a> {
    /// `from` is relative to `manifest`.
    pub fn open(
        builder: &'a Builder<'a>,
        manifest: &Source,
        layouts: &Layouts,
        name: ImageName,
        from: Option<&str>,
        platform: Platform,
    ) -> Result<Self> {
        let origin = match from
            .map(Location::parse)
            .transpose()
            .map_err(anyhow::Error::msg)?
        {
            None => Origin::Registry(Repository::source(builder.network, &name.repository)),
            Some(Location::Images(path)) => {
                return Self::local(builder, layouts, &manifest.resolve(path), name, platform);
            }
            Some(_) => bail!("its `from` is not a layout or an archive"),
        };
        Ok(Self {
            builder,
            name,
            origin,
        })
    }

    pub fn local(
        builder: &'a Builder<'a>,
        layouts: &Layouts,
        path: &Path,
        name: ImageName,
        platform: Platform,
    ) -> Result<Self> {
        let scratch = || Ok(builder.store.temporary()?.into_file());
        let (image, shown) = (
            layouts.image(path, &name, platform, scratch),
            path.display().to_string(),
        );
        let origin = Origin::Local(image.with_context(|| format!("reading {shown}"))?, shown);
        Ok(Self {
            builder,
            name,
            origin,
        })
    }

    pub fn is_mirror(&self) -> bool {
        matches!(&self.origin, Origin::Registry(repository) if repository.is_mirror)
    }

    /// The index or manifest that the name stands for now.
    pub fn top(&self) -> Result<Descriptor> {
        let expected = self.name.digest.map_or(Expected::Nothing, |digest| {
            Expected::Checksum(digest, "the digest in its name")
        });
        let repository = match &self.origin {
            Origin::Registry(repository) => repository,
            Origin::Local(images, path) => {
                expected.check(images.top.blob(), path)?;
                return Ok(images.top.clone());
            }
        };
        let store = self.builder.store;
        let stored = self.name.digest.and_then(|digest| store.find(digest));
        let bytes = match stored.filter(|blob| blob.size <= limits::DOCUMENT) {
            Some(blob) => fs::read(store.path(blob.digest))?,
            None => {
                let reference = self.name.digest.map(String::from).or(self.name.tag.clone());
                let request = repository.manifest(&reference.unwrap_or_default());
                self.builder
                    .network
                    .send(&request)?
                    .success()?
                    .bytes(limits::DOCUMENT)?
            }
        };
        let Blob { digest, size } = expected.check(store.add(bytes.as_slice())?, "its manifest")?;
        Ok(Descriptor {
            media_type: media_type_of(&bytes)?,
            size,
            digest,
        })
    }

    /// An index or a manifest.
    pub fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(descriptor, true)
    }

    pub fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(descriptor, false)
    }

    pub fn original_layer(&self, layer: &Descriptor) -> Result<()> {
        ensure!(
            layer.size <= limits::BLOB,
            "it has a layer over the limit of 256 GiB"
        );
        self.fetch(layer, false)
    }

    /// Puts a layer into the store as a plain tar, which must have the digest `diff_id`.
    pub fn plain_layer(&self, layer: &Descriptor, diff_id: Digest) -> Result<Blob> {
        let Builder {
            store, observer, ..
        } = self.builder;
        // Its own key, because the download claims a digest that may be the same.
        let _claim = store.claim(Digest::of(format!("unpack {diff_id}")))?;
        if let Some(plain) = store.find(diff_id) {
            return Ok(plain);
        }
        self.original_layer(layer)?;
        if layer.digest == diff_id {
            return Ok(layer.blob());
        }
        let task = observer.task(
            &format!("Unpacking {}", self.label(layer)),
            Some(layer.size),
        );
        let plain = decompressed(Tracked(store.reader(layer.digest)?, &*task))?;
        let limit = limits::expansion(layer.size).min(limits::BLOB);
        let found = (store.add(plain.take(limit)))
            .with_context(|| format!("unpacking layer {}", layer.digest))?;
        if found.digest != diff_id {
            // It may be large, and nothing will ask for it.
            ensure!(
                found.size < limit || fs::remove_file(store.path(found.digest)).is_err(),
                "layer {} expands beyond the limit of 200 times plus 4 GiB",
                layer.digest,
            );
            bail!(
                "layer {} unpacks to {}, but the image's config says {diff_id}",
                layer.digest,
                found.digest
            );
        }
        Ok(found)
    }

    fn document(&self, descriptor: &Descriptor, is_manifest: bool) -> Result<Vec<u8>> {
        ensure!(
            descriptor.size <= limits::DOCUMENT,
            "it has a manifest or config over the limit of 8 MiB"
        );
        self.fetch(descriptor, is_manifest)?;
        Ok(fs::read(self.builder.store.path(descriptor.digest))?)
    }

    fn fetch(&self, descriptor: &Descriptor, is_manifest: bool) -> Result<()> {
        let (digest, expected) = (descriptor.digest, Expected::Pinned(descriptor.blob()));
        match &self.origin {
            Origin::Registry(repository) => {
                let request = match is_manifest {
                    true => repository.manifest(&digest.to_string()),
                    false => repository.blob(digest),
                };
                self.builder
                    .download(&request, expected, &self.label(descriptor))
            }
            Origin::Local(images, path) => {
                let open = || {
                    images
                        .reader(digest)
                        .with_context(|| format!("reading {path}"))
                };
                self.builder
                    .copy_in(open, expected, &format!("a blob of {path}"))
            }
        }?;
        Ok(())
    }

    fn label(&self, descriptor: &Descriptor) -> String {
        let name = self.name.repository.rsplit('/').next().unwrap_or_default();
        format!("{name} {}", descriptor.digest.short())
    }
}

/// From the document alone: a header could differ between mirrors, and would reach the lock.
fn media_type_of(bytes: &[u8]) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Shape {
        media_type: Option<String>,
        manifests: Option<IgnoredAny>,
        layers: Option<IgnoredAny>,
    }
    let shape: Shape =
        serde_json::from_slice(bytes).context("the registry's answer is not a manifest")?;
    Ok(match (shape.media_type.as_deref(), shape.manifests, shape.layers) {
        (Some(known @ (oci::INDEX | oci::DOCKER_INDEX)), Some(_), None)
        | (Some(known @ (oci::MANIFEST | oci::DOCKER_MANIFEST)), None, Some(_)) => known,
        (None, Some(_), None) => oci::INDEX,
        (None, None, Some(_)) => oci::MANIFEST,
        _ => bail!("it is neither an OCI image nor a Docker one of schema 2; push it again with a current tool"),
    }
    .to_owned())
}
