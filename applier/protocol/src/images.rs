//! The images that a host's containerd must hold.

use std::path::PathBuf;

use kbundle_bundles::{Blob, Descriptor};
use serde::{Deserialize, Serialize};

use crate::Secret;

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
        fn short(name: &str) -> &str {
            let name = name
                .trim_start_matches("index.docker.io/")
                .trim_start_matches("docker.io/");
            let name = name.strip_prefix("library/").unwrap_or(name);
            name.strip_suffix(":latest").unwrap_or(name)
        }
        self.names.iter().any(|name| match reference.rfind('@') {
            Some(at) => name.ends_with(&reference[at..]),
            None => short(name) == short(reference),
        })
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> + '_ {
        [self.config]
            .into_iter()
            .chain(self.layers.iter().map(Descriptor::blob))
    }
}

/// A site's registry, as a host reaches it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SiteRegistry {
    /// Up to a repository's name.
    pub url: String,
    /// As PEM.
    pub ca: Option<String>,
    /// `USER:PASSWORD`.
    pub login: Option<Secret>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_answers_only_to_its_own_names() {
        let answers = |name: &str, reference| {
            let (names, config) = (vec![name.to_owned()], Blob::of(b""));
            HostImage {
                names,
                config,
                layers: Vec::new(),
            }
            .answers_to(reference)
        };
        for reference in ["busybox", "library/busybox:latest", "docker.io/busybox"] {
            assert!(answers("docker.io/library/busybox:latest", reference));
            assert!(!answers("quay.io/library/busybox:latest", reference));
            assert!(!answers("docker.io/library/busybox:1", reference));
        }
    }
}
