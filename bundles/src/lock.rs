//! The lock: everything a bundle holds, and where it came from.

use std::collections::BTreeSet;

use semver::Version;
use serde::{Deserialize, Serialize};

use crate::{Blob, Digest, Platform};

/// `kbundle.lock` as TOML, and a bundle's list of contents as JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Lock {
    pub format: u32,
    pub name: String,
    pub version: String,
    pub kubernetes: Version,
    pub platforms: BTreeSet<Platform>,
    /// Names the grouping, the parameters and the zstd that turn this lock into bytes.
    pub recipe: String,
    #[serde(rename = "binary")]
    pub binaries: Vec<Binary>,
    #[serde(rename = "image")]
    pub images: Vec<Image>,
}

/// The roles and groups that get an artifact. Empty means every host.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Audience(pub BTreeSet<String>);

impl Audience {
    pub fn is_everyone(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a host with this role and these groups is addressed.
    pub fn includes<'a>(&self, mut role_and_groups: impl Iterator<Item = &'a str>) -> bool {
        self.is_everyone() || role_and_groups.any(|name| self.0.contains(name))
    }
}

/// One download for one platform: a program, or an archive of programs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Binary {
    /// `kubeadm`, `kubelet`, `kubectl`, `containerd`, `runc`, `cni-plugins` or `crictl`.
    pub name: String,
    pub version: Version,
    pub platform: Platform,
    #[serde(default, skip_serializing_if = "Audience::is_everyone")]
    pub only: Audience,
    /// Upstream's URL, never a mirror's.
    pub source: String,
    pub size: u64,
    pub digest: Digest,
    pub files: Vec<InstalledFile>,
}

/// An executable that a bundle carries.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InstalledFile {
    /// `bin/NAME` for a program, `cni/NAME` for a CNI plugin.
    pub path: String,
    pub size: u64,
    pub digest: Digest,
}

impl InstalledFile {
    pub fn blob(&self) -> Blob {
        Blob {
            digest: self.digest,
            size: self.size,
        }
    }
}

/// One image for one platform.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Image {
    /// Normalised as the CRI looks it up, such as `docker.io/library/busybox`.
    pub repository: String,
    /// Absent for an image that the manifest names by digest alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    pub purpose: Purpose,
    pub platform: Platform,
    #[serde(default, skip_serializing_if = "Audience::is_everyone")]
    pub only: Audience,
    /// Upstream's multi-platform index, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<Descriptor>,
    pub manifest: Descriptor,
    pub config: Descriptor,
    pub layers: Vec<Layer>,
}

/// Why an image is in the bundle.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    KubeProxy,
    Etcd,
    Coredns,
    Pause,
    Lvscare,
    /// The manifest lists it.
    Listed,
}

/// A blob with its OCI media type.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Descriptor {
    pub media_type: String,
    pub size: u64,
    pub digest: Digest,
}

impl Descriptor {
    pub fn blob(&self) -> Blob {
        Blob {
            digest: self.digest,
            size: self.size,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layer {
    /// The layer as upstream serves it.
    pub upstream: Descriptor,
    /// The plain tar, whose digest is the config's `diff_id`.
    pub plain: Blob,
}

impl Image {
    /// `repository:tag`, or `repository@digest` without a tag.
    pub fn name(&self) -> String {
        match &self.tag {
            Some(tag) => format!("{}:{tag}", self.repository),
            None => {
                let top = self.index.as_ref().unwrap_or(&self.manifest);
                format!("{}@{}", self.repository, top.digest)
            }
        }
    }

    /// The layers in the form that the bundle carries and hosts import.
    pub fn carried_layers(&self) -> impl Iterator<Item = Descriptor> + '_ {
        self.layers.iter().map(|layer| Descriptor {
            media_type: "application/vnd.oci.image.layer.v1.tar".to_owned(),
            size: layer.plain.size,
            digest: layer.plain.digest,
        })
    }
}
