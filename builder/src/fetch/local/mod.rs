//! Images on disk: an OCI layout, as a directory or a tar, or what `docker save` writes.

mod layout;
mod tree;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    fs::File,
    io::{self, Cursor, Read},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use kbundle_bundles::{Blob, Descriptor, Digest, Platform, oci};
use kbundle_manifests::manifest::ImageName;
use layout::{Layout, Listing, Saved};
use tree::Tree;

use super::compression::Compression;

/// Each may hold a file open, and the expanded copy of a compressed archive.
const KEPT_OPEN: usize = 8;

/// The layouts that were used last, so that one with many images is not read again for each.
#[derive(Default)]
pub struct Layouts(Mutex<VecDeque<(PathBuf, Arc<Slot>)>>);

/// Locked while its layout is read, so that other threads wait for that.
type Slot = Mutex<Option<Arc<Layout>>>;

impl Layouts {
    /// A compressed tar is first expanded into the file that `scratch` makes.
    pub fn image(
        &self,
        path: &Path,
        name: &ImageName,
        platform: Platform,
        scratch: impl FnOnce() -> io::Result<File>,
    ) -> Result<LocalImage> {
        let layout = self.open(path, scratch)?;
        match &layout.listing {
            Listing::Oci(links) => Ok(LocalImage {
                top: links.choose(name, platform)?.descriptor(),
                layout: Arc::clone(&layout),
                paths: HashMap::new(),
                made_manifest: None,
            }),
            Listing::Docker(saved) => LocalImage::from_docker_archive(&layout, saved.choose(name)?),
        }
    }

    /// The name of each of its images. `None` for one that has no full name.
    pub fn names(
        &self,
        path: &Path,
        scratch: impl FnOnce() -> io::Result<File>,
    ) -> Result<BTreeSet<Option<ImageName>>> {
        Ok(self.open(path, scratch)?.listing.names())
    }

    fn open(&self, path: &Path, scratch: impl FnOnce() -> io::Result<File>) -> Result<Arc<Layout>> {
        let slot = self.slot(path);
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        let layout = match slot.take() {
            Some(layout) => layout,
            None => Arc::new(Layout::read(Tree::open(path, scratch)?)?),
        };
        Ok(Arc::clone(slot.insert(layout)))
    }

    fn slot(&self, path: &Path) -> Arc<Slot> {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let position = recent.iter().position(|(known, _)| known == path);
        let known = position.and_then(|position| recent.remove(position));
        let slot = known.map(|(_, slot)| slot).unwrap_or_default();
        recent.push_front((path.into(), Arc::clone(&slot)));
        recent.truncate(KEPT_OPEN);
        slot
    }
}

/// One image of a layout or an archive.
pub struct LocalImage {
    layout: Arc<Layout>,
    /// Its index or manifest.
    pub top: Descriptor,
    /// In Docker's older format, blobs have arbitrary names and there is no manifest.
    paths: HashMap<Digest, String>,
    made_manifest: Option<Vec<u8>>,
}

impl LocalImage {
    pub fn reader(&self, digest: Digest) -> Result<Box<dyn Read>> {
        match (&self.made_manifest, self.paths.get(&digest)) {
            (Some(manifest), _) if digest == self.top.digest => {
                Ok(Box::new(Cursor::new(manifest.clone())))
            }
            (_, Some(path)) => self.layout.tree.reader(path),
            _ => self
                .layout
                .tree
                .reader(&format!("blobs/sha256/{}", digest.hex())),
        }
    }

    fn from_docker_archive(layout: &Arc<Layout>, image: &Saved) -> Result<Self> {
        let mut paths = HashMap::new();
        let mut describe = |path: &String, media_type: String| -> Result<Descriptor> {
            let Blob { digest, size } = layout.blob(path)?;
            paths.insert(digest, path.clone());
            Ok(Descriptor {
                media_type,
                size,
                digest,
            })
        };
        let config = describe(&image.config, oci::CONFIG.to_owned())?;
        let mut layers = Vec::new();
        for path in &image.layers {
            let mut magic = Vec::new();
            layout.tree.reader(path)?.take(4).read_to_end(&mut magic)?;
            let suffix = match Compression::of(&magic) {
                Compression::Gzip => "+gzip",
                Compression::Zstd => "+zstd",
                Compression::None => "",
            };
            layers.push(describe(path, format!("{}{suffix}", oci::PLAIN_LAYER))?);
        }
        let manifest = oci::manifest_of(&config, layers.into_iter());
        let Blob { digest, size } = Blob::of(&manifest);
        let top = Descriptor {
            media_type: oci::MANIFEST.to_owned(),
            size,
            digest,
        };
        Ok(Self {
            layout: Arc::clone(layout),
            top,
            paths,
            made_manifest: Some(manifest),
        })
    }
}
