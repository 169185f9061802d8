//! The images that a host's containerd must hold.

use std::path::PathBuf;

use kbundle_bundles::{Blob, Descriptor};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ImageSet {
    pub socket: PathBuf,
    /// containerd's data directory.
    pub root: PathBuf,
    /// The snapshotter that the runtime starts containers from, where it is not the default.
    pub snapshotter: Option<String>,
    pub images: Vec<HostImage>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HostImage {
    /// Every name a pod may use. The first is the one people know.
    pub names: Vec<String>,
    pub config: Blob,
    pub layers: Vec<Descriptor>,
}

impl HostImage {
    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    /// Pods may leave out Docker Hub's prefixes and `:latest`, and give a tag beside a digest.
    pub fn answers_to(&self, reference: &str) -> bool {
        let ending = match reference.rsplit_once('@') {
            Some((_, digest)) => format!("@{digest}"),
            None if reference
                .rsplit('/')
                .next()
                .is_some_and(|last| last.contains(':')) =>
            {
                format!("/{reference}")
            }
            None => format!("/{reference}:latest"),
        };
        self.names
            .iter()
            .any(|name| format!("/{name}").ends_with(&ending))
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> + '_ {
        [self.config]
            .into_iter()
            .chain(self.layers.iter().map(Descriptor::blob))
    }
}
