//! The images that a host's containerd must hold.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use kbundle_bundles::{Blob, Descriptor, Digest};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Secret;

/// Where each node serves its images to its own containerd. Only root can listen on so low a port.
pub const NODE_REGISTRY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 301);
pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";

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
    /// Upstream's index and manifest, for pulls by their digests. A host can do without them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub documents: Vec<Descriptor>,
}

impl HostImage {
    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    /// Pods may leave out Docker Hub's prefixes and `:latest`, and give a tag beside a digest.
    pub fn answers_to(&self, reference: &str) -> bool {
        fn short(name: &str) -> &str {
            let name = name.strip_prefix("index.docker.io/").unwrap_or(name);
            let name = name.strip_prefix("docker.io/").unwrap_or(name);
            let name = name.strip_prefix("library/").unwrap_or(name);
            name.strip_suffix(":latest").unwrap_or(name)
        }
        self.names.iter().any(|name| match reference.rfind('@') {
            Some(at) => name.ends_with(&reference[at..]),
            None => short(name) == short(reference),
        })
    }

    /// Upstream's manifest names compressed layers, so the image gets one that names the carried layers.
    pub fn manifest(&self) -> Vec<u8> {
        let describe = |media_type: &str, blob: Blob| json!({"digest": blob.digest, "mediaType": media_type, "size": blob.size});
        let layers = Vec::from_iter(
            self.layers
                .iter()
                .map(|layer| describe(&layer.media_type, layer.blob())),
        );
        let config = describe(CONFIG_TYPE, self.config);
        json!({"config": config, "layers": layers, "mediaType": MANIFEST_TYPE, "schemaVersion": 2})
            .to_string()
            .into_bytes()
    }

    pub fn manifest_digest(&self) -> Digest {
        Digest::of(self.manifest())
    }

    pub fn blobs_and_documents(&self) -> impl Iterator<Item = Blob> + '_ {
        self.blobs()
            .chain(self.documents.iter().map(Descriptor::blob))
    }

    /// The config and the layers.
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
                documents: Vec::new(),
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
