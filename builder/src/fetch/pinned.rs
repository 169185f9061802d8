//! Bringing the files that a bundle carries whole into the store, from any kind of source.

use std::{
    fs::{self, File},
    io::Cursor,
};

use anyhow::{Context, Result, anyhow};
use kbundle_bundles::{Artifact, Blob};
use kbundle_manifests::{
    Source,
    manifest::{Location, ready_values},
};

use super::{chart, download::Expected, tools};
use crate::{
    builder::{Builder, concurrently},
    net::Repository,
};

/// How a local file is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Bytes,
    /// As UTF-8 with plain line ends, so that the editor and the checkout make no difference.
    Text,
    /// A directory is archived.
    Chart,
}

impl Builder<'_> {
    /// A path in `source` is relative to `manifest`.
    pub(crate) fn fetch_source(
        &self,
        manifest: &Source,
        source: &str,
        reading: Reading,
        expected: Expected,
    ) -> Result<Blob> {
        let label = source.rsplit('/').next().unwrap_or(source);
        match source.split_once(':') {
            Some(("oci", name)) => {
                let repository = Repository::source(self.network, name.trim_start_matches('/'));
                let digest = expected.digest().context("a registry is asked by digest")?;
                self.download(&repository.blob(digest), expected, label)
            }
            Some(("ready", _)) => {
                let open = || {
                    ready_values(source)
                        .map(Cursor::new)
                        .context("a later kbundle made this lock; build with that one")
                };
                self.copy_in(open, expected, source)
            }
            Some(("kustomize", written)) => {
                let open = || {
                    Err::<File, _>(anyhow!(
                        "{written} does not exist; put it back, or build with --from"
                    ))
                };
                self.copy_in(open, expected, written)
            }
            Some(("iso", place)) => {
                let (image, member) = place
                    .rsplit_once('#')
                    .context("it names no file in the ISO")?;
                self.copy_in(
                    || tools::iso_member(&manifest.resolve(image), member, self.store),
                    expected,
                    place,
                )
            }
            Some(("file", written)) if reading == Reading::Text => {
                let open = || {
                    Ok(Cursor::new(
                        Source::read(&manifest.resolve(written))?.text().to_owned(),
                    ))
                };
                self.copy_in(open, expected, written)
            }
            Some(("file", written))
                if reading == Reading::Chart && manifest.resolve(written).is_dir() =>
            {
                self.copy_in(
                    || chart::archive(&manifest.resolve(written)).map(Cursor::new),
                    expected,
                    written,
                )
            }
            _ => self.fetch_url_or_file(manifest, source, expected, label),
        }
    }

    pub(crate) fn fill_pins(&self, manifest: &Source, artifact: Artifact) -> Result<()> {
        concurrently(&artifact.pins(), |&pin| {
            let reading = match artifact {
                Artifact::Addon(addon)
                    if addon.chart.as_ref().is_some_and(|it| it.archive == *pin) =>
                {
                    Reading::Chart
                }
                Artifact::Addon(_) | Artifact::Hook(_) => Reading::Text,
                _ => Reading::Bytes,
            };
            self.fetch_source(manifest, &pin.source, reading, Expected::Pinned(pin.blob()))
        })
        .map(drop)
    }

    pub(crate) fn stored_text(&self, blob: Blob, name: &str) -> Result<String> {
        let bytes = fs::read(self.store.path(blob.digest))?;
        Ok(Source::from_bytes(name.as_ref(), &bytes)?.text().to_owned())
    }

    pub(crate) fn stored_file(&self, blob: Blob) -> Result<File> {
        Ok(self.store.reader(blob.digest)?)
    }
}

impl Builder<'_> {
    /// Brings a URL or a file into the store, byte for byte. A path in `source` is relative to `manifest`.
    pub(crate) fn fetch_url_or_file(
        &self,
        manifest: &Source,
        source: &str,
        expected: Expected,
        label: &str,
    ) -> Result<Blob> {
        match Location::parse(source).map_err(anyhow::Error::msg)? {
            Location::Url(url) => self.download(&self.network.get(url), expected, label),
            Location::File(written) => {
                let path = manifest.resolve(written);
                let open = || {
                    let shown = path.display();
                    anyhow::ensure!(
                        !path.is_dir(),
                        "{shown} is a directory; name a file, with an entry for each one that is needed"
                    );
                    File::open(&path).with_context(|| format!("can't read {shown}"))
                };
                self.copy_in(open, expected, written)
            }
            Location::Images(_) => anyhow::bail!("{source} is not a URL or a file"),
        }
    }
}
