//! A lock seen as artifacts and the blobs that a bundle carries for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use crate::{Audience, Binary, Blob, Descriptor, Image, InstalledFile, Lock, Platform, limits};

/// One entry of a lock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Artifact<'a> {
    Binary(&'a Binary),
    Image(&'a Image),
}

impl<'a> Artifact<'a> {
    /// Unique within a platform.
    pub fn name(self) -> String {
        match self {
            Self::Binary(binary) => binary.name.clone(),
            Self::Image(image) => image.name(),
        }
    }

    pub fn platform(self) -> Platform {
        match self {
            Self::Binary(binary) => binary.platform,
            Self::Image(image) => image.platform,
        }
    }

    pub fn only(self) -> &'a Audience {
        match self {
            Self::Binary(binary) => &binary.only,
            Self::Image(image) => &image.only,
        }
    }

    /// What a full bundle carries for it.
    pub fn blobs(self) -> Vec<Blob> {
        match self {
            Self::Binary(binary) => binary.files.iter().map(InstalledFile::blob).collect(),
            Self::Image(image) => {
                let layers = image.carried_layers().map(|layer| layer.blob());
                let documents = image.documents().map(Descriptor::blob);
                documents.chain(layers).collect()
            }
        }
    }
}

impl fmt::Display for Artifact<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.platform())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidLock(String);

impl Lock {
    /// The newest `format` that this kbundle reads, and the one it writes.
    pub const FORMAT: u32 = 1;

    pub fn artifacts(&self) -> impl Iterator<Item = Artifact<'_>> {
        let binaries = self.binaries.iter().map(Artifact::Binary);
        binaries.chain(self.images.iter().map(Artifact::Image))
    }

    /// Every blob that a full bundle carries.
    pub fn blobs(&self) -> BTreeSet<Blob> {
        self.artifacts().flat_map(Artifact::blobs).collect()
    }

    /// Checks the rules that span fields. Deserialising has checked each field alone.
    pub fn check(&self) -> Result<(), InvalidLock> {
        let mut names = BTreeSet::new();
        let mut paths = BTreeSet::new();
        let mut sizes = BTreeMap::new();
        let mut documents = 0;
        for artifact in self.artifacts() {
            let invalid = |problem: &str| Err(InvalidLock(format!("{artifact} {problem}")));
            if !self.platforms.contains(&artifact.platform()) {
                return invalid("is for a platform that is not listed");
            }
            if !names.insert((artifact.name(), artifact.platform())) {
                return invalid("is listed twice");
            }
            for blob in artifact.blobs() {
                if blob.size > limits::BLOB {
                    return invalid("has a file or layer over the limit of 256 GiB");
                }
                if *sizes.entry(blob.digest).or_insert(blob.size) != blob.size {
                    return invalid(&format!("gives {} a second size", blob.digest));
                }
            }
            match artifact {
                Artifact::Binary(binary) => {
                    for file in &binary.files {
                        if !paths.insert((&file.path, binary.platform)) {
                            return invalid(&format!("installs a second {}", file.path));
                        }
                    }
                }
                Artifact::Image(image) => {
                    if image.documents().any(|it| it.size > limits::DOCUMENT) {
                        return invalid("has a manifest or config over the limit of 8 MiB");
                    }
                    documents += image.documents().map(|it| it.size).sum::<u64>();
                    if documents > limits::DOCUMENTS {
                        return invalid("takes all manifests and configs over the limit of 2 GiB");
                    }
                }
            }
        }
        Ok(())
    }
}
