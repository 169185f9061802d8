//! The parts of OCI and Docker image documents that tie an image's name to its layers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Descriptor, Digest, Image, Platform, names};

pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const PLAIN_LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

/// The `Accept` header of a request for a manifest or an index.
pub fn accepted() -> String {
    [INDEX, MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST].join(", ")
}

/// One document's reference to another blob.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    #[serde(deserialize_with = "names::media_type")]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub platform: Option<System>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotations: Option<BTreeMap<String, String>>,
}

impl Link {
    pub fn descriptor(&self) -> Descriptor {
        Descriptor {
            media_type: self.media_type.clone(),
            size: self.size,
            digest: self.digest,
        }
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        Some(self.annotations.as_ref()?.get(key)?)
    }
}

impl From<Descriptor> for Link {
    fn from(descriptor: Descriptor) -> Self {
        Self {
            media_type: descriptor.media_type,
            digest: descriptor.digest,
            size: descriptor.size,
            platform: None,
            annotations: None,
        }
    }
}

/// Any platform, including those that kbundle does not serve.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct System {
    pub architecture: String,
    pub os: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
}

impl System {
    /// Whether every host of that platform can run it.
    pub fn suits(&self, platform: Platform) -> bool {
        let baseline = match platform {
            Platform::Amd64 => "v1",
            Platform::Arm64 => "v8",
        };
        let variant = self.variant.as_deref().unwrap_or_default();
        self.os == "linux"
            && self.architecture == platform.architecture()
            && (variant.is_empty() || variant == baseline)
    }
}

impl From<Platform> for System {
    fn from(platform: Platform) -> Self {
        Self {
            architecture: platform.architecture().to_owned(),
            os: "linux".to_owned(),
            variant: None,
        }
    }
}

impl std::fmt::Display for System {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().try_for_each(|it| write!(f, "/{it}"))
    }
}

#[derive(Debug, Deserialize)]
pub struct Index {
    pub manifests: Vec<Link>,
}

#[derive(Debug, Deserialize)]
pub struct Manifest {
    pub config: Link,
    pub layers: Vec<Link>,
}

#[derive(Debug, Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub system: System,
    pub rootfs: RootFs,
}

#[derive(Debug, Deserialize)]
pub struct RootFs {
    pub diff_ids: Vec<Digest>,
}

/// An OCI index of these manifests.
pub fn index_of(manifests: &[Link]) -> Vec<u8> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Written<'a> {
        schema_version: u8,
        media_type: &'a str,
        manifests: &'a [Link],
    }
    crate::file::to_json(&Written {
        schema_version: 2,
        media_type: INDEX,
        manifests,
    })
}

/// An OCI manifest of this config and these layers.
pub fn manifest_of(config: &Descriptor, layers: impl Iterator<Item = Descriptor>) -> Vec<u8> {
    artifact_of(
        Descriptor {
            media_type: CONFIG.to_owned(),
            ..config.clone()
        },
        layers,
    )
}

/// The same for what is no image, and has a config of its own type.
pub fn artifact_of(config: Descriptor, layers: impl Iterator<Item = Descriptor>) -> Vec<u8> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Written<'a> {
        schema_version: u8,
        media_type: &'a str,
        config: Link,
        layers: Vec<Link>,
    }
    crate::file::to_json(&Written {
        schema_version: 2,
        media_type: MANIFEST,
        config: config.into(),
        layers: layers.map(Link::from).collect(),
    })
}

impl Image {
    /// Checks that one of [`Image::documents`] says what the lock says. Together they lead from
    /// upstream's digest to the plain layers.
    pub fn check_document(&self, digest: Digest, bytes: &[u8]) -> Result<(), String> {
        fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T, String> {
            serde_json::from_slice(bytes).map_err(|error| format!("its {what} is invalid: {error}"))
        }
        if self.index.as_ref().is_some_and(|it| it.digest == digest) {
            let mut listed = parse::<Index>(bytes, "index")?.manifests.into_iter();
            if !listed.any(|link| link.descriptor().blob() == self.manifest.blob()) {
                return Err("its index does not list its manifest".to_owned());
            }
        }
        if self.manifest.digest == digest {
            let manifest = parse::<Manifest>(bytes, "manifest")?;
            let pinned = self.layers.iter().map(|layer| layer.upstream.clone());
            if manifest.config.descriptor() != self.config
                || !manifest.layers.iter().map(Link::descriptor).eq(pinned)
            {
                return Err("its manifest names another config or other layers".to_owned());
            }
        }
        if self.config.digest == digest {
            let pinned = self.layers.iter().map(|layer| layer.plain.digest);
            if !pinned.eq(parse::<Config>(bytes, "config")?.rootfs.diff_ids) {
                return Err("its config names other layers".to_owned());
            }
        }
        Ok(())
    }
}
