//! The lock: everything a bundle holds, and where it came from.

use std::collections::BTreeSet;

use semver::Version;
use serde::{Deserialize, Serialize};

use crate::{Addon, Audience, Blob, Digest, PackageSet, Platform, SiteFile, SiteHook, names};

/// `kbundle.lock` as TOML, and a bundle's list of contents as JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Lock {
    pub format: u32,
    #[serde(deserialize_with = "names::word")]
    pub name: String,
    #[serde(deserialize_with = "names::word")]
    pub version: String,
    pub kubernetes: Version,
    pub platforms: BTreeSet<Platform>,
    /// Names the grouping, the parameters and the zstd that turn this lock into bytes.
    #[serde(deserialize_with = "names::word")]
    pub recipe: String,
    /// What this kubeadm asks for, before any override, so that checking the lock runs no program.
    #[serde(default, deserialize_with = "names::lines")]
    pub kubeadm_images: Vec<String>,
    /// The manifest that this lock was made from, without its comments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest: Option<String>,
    #[serde(rename = "binary")]
    pub binaries: Vec<Binary>,
    #[serde(rename = "image")]
    pub images: Vec<Image>,
    /// In the order of installation.
    #[serde(rename = "addon", default, skip_serializing_if = "Vec::is_empty")]
    pub addons: Vec<Addon>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<PackageSet>,
    #[serde(rename = "file", default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<SiteFile>,
    #[serde(rename = "hook", default, skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<SiteHook>,
}

/// One download for one platform: a program, or an archive of programs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Binary {
    /// `kubeadm`, `kubelet`, `kubectl`, `containerd`, `runc`, `cni-plugins`, `crictl` or `helm`.
    #[serde(deserialize_with = "names::word")]
    pub name: String,
    pub version: Version,
    pub platform: Platform,
    #[serde(default, skip_serializing_if = "Audience::is_everyone")]
    pub only: Audience,
    /// Upstream's URL, never a mirror's; or `file:` and a path as the manifest gives it.
    #[serde(deserialize_with = "names::line")]
    pub source: String,
    pub size: u64,
    pub digest: Digest,
    pub files: Vec<InstalledFile>,
}

impl Binary {
    /// The download itself, which a bundle carries only if it is a bare program.
    pub fn blob(&self) -> Blob {
        Blob {
            digest: self.digest,
            size: self.size,
        }
    }
}

/// An executable that a bundle carries.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InstalledFile {
    /// `bin/NAME` for a program, `cni/NAME` for a CNI plugin.
    #[serde(deserialize_with = "names::installed_path")]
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
    #[serde(deserialize_with = "names::repository")]
    pub repository: String,
    /// Absent for an image that the manifest names by digest alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "names::optional_tag")]
    pub tag: Option<String>,
    pub purpose: Purpose,
    pub platform: Platform,
    #[serde(default, skip_serializing_if = "Audience::is_everyone")]
    pub only: Audience,
    /// The local layout or archive it was read from, as the manifest gives it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "names::optional_line")]
    pub from: Option<String>,
    /// Whether the bundle carries the layers as upstream serves them, rather than as plain tars.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub original_layers: bool,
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
    /// An add-on's pods run it.
    Addon,
}

impl Purpose {
    pub fn is_kubeadms(self) -> bool {
        !matches!(self, Self::Lvscare | Self::Listed | Self::Addon)
    }
}

/// A blob with its OCI media type.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Descriptor {
    #[serde(deserialize_with = "names::media_type")]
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
            None => format!("{}@{}", self.repository, self.top().digest),
        }
    }

    /// What the name resolved to upstream: the index, or else the manifest.
    pub fn top(&self) -> &Descriptor {
        self.index.as_ref().unwrap_or(&self.manifest)
    }

    /// Upstream's index, manifest and config, which the bundle carries unchanged.
    pub fn documents(&self) -> impl Iterator<Item = &Descriptor> {
        self.index.iter().chain([&self.manifest, &self.config])
    }

    /// The layers in the form that the bundle carries and hosts import.
    pub fn carried_layers(&self) -> impl Iterator<Item = Descriptor> + '_ {
        self.layers.iter().map(|layer| {
            if self.original_layers {
                return layer.upstream.clone();
            }
            Descriptor {
                media_type: "application/vnd.oci.image.layer.v1.tar".to_owned(),
                size: layer.plain.size,
                digest: layer.plain.digest,
            }
        })
    }
}
