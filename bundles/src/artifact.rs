//! A lock seen as artifacts and the blobs that a bundle carries for them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::LazyLock,
};

use crate::{
    Addon, Audience, Binary, Blob, Descriptor, Image, InstalledFile, Lock, PackageSet, Pinned,
    Platform, SiteFile, SiteHook, limits,
};

/// One entry of a lock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Artifact<'a> {
    Binary(&'a Binary),
    Image(&'a Image),
    Addon(&'a Addon),
    Packages(&'a PackageSet),
    File(&'a SiteFile),
    Hook(&'a SiteHook),
}

impl<'a> Artifact<'a> {
    pub fn kind(self) -> &'static str {
        match self {
            Self::Binary(_) => "program",
            Self::Image(_) => "image",
            Self::Addon(_) => "addon",
            Self::Packages(_) => "packages",
            Self::File(_) => "file",
            Self::Hook(_) => "hook",
        }
    }

    /// Unique within a kind and a platform, except that a file may have other content for other hosts.
    pub fn name(self) -> String {
        match self {
            Self::Binary(binary) => binary.name.clone(),
            Self::Image(image) => image.name(),
            Self::Addon(addon) => addon.name.clone(),
            Self::Packages(set) => set.distribution.clone(),
            Self::File(file) => file.to.clone(),
            Self::Hook(hook) => hook.name.clone(),
        }
    }

    /// `None` for what serves every platform.
    pub fn platform(self) -> Option<Platform> {
        match self {
            Self::Binary(binary) => Some(binary.platform),
            Self::Image(image) => Some(image.platform),
            Self::Packages(set) => Some(set.platform),
            Self::Addon(_) | Self::File(_) | Self::Hook(_) => None,
        }
    }

    pub fn only(self) -> &'a Audience {
        static CONTROL_PLANES: LazyLock<Audience> = LazyLock::new(Audience::control_planes);
        match self {
            Self::Binary(binary) => &binary.only,
            Self::Image(image) => &image.only,
            Self::Addon(_) => &CONTROL_PLANES,
            Self::Packages(set) => &set.only,
            Self::File(file) => &file.only,
            Self::Hook(hook) => &hook.only,
        }
    }

    /// The files that it carries whole. Programs and images have none.
    pub fn pins(self) -> Vec<&'a Pinned> {
        match self {
            Self::Binary(_) | Self::Image(_) => Vec::new(),
            Self::Addon(addon) => addon.files().collect(),
            Self::Packages(set) => set.packages.iter().map(|it| &it.file).collect(),
            Self::File(file) => vec![&file.content],
            Self::Hook(hook) => vec![&hook.script],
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
            _ => self.pins().into_iter().map(Pinned::blob).collect(),
        }
    }
}

impl fmt::Display for Artifact<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.platform() {
            Some(platform) => write!(f, "{} ({platform})", self.name()),
            None => write!(f, "{} {}", self.kind(), self.name()),
        }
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
        binaries
            .chain(self.images.iter().map(Artifact::Image))
            .chain(self.addons.iter().map(Artifact::Addon))
            .chain(self.packages.iter().map(Artifact::Packages))
            .chain(self.files.iter().map(Artifact::File))
            .chain(self.hooks.iter().map(Artifact::Hook))
    }

    pub fn pod_network(&self) -> Option<&Addon> {
        self.addons.iter().find(|addon| addon.pod_network)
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
            if artifact
                .platform()
                .is_some_and(|it| !self.platforms.contains(&it))
            {
                return invalid("is for a platform that is not listed");
            }
            let hosts = matches!(artifact, Artifact::File(_)).then(|| artifact.only());
            if !names.insert((artifact.kind(), artifact.name(), artifact.platform(), hosts)) {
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
                Artifact::Addon(addon) if addon.chart.is_some() != addon.manifests.is_empty() => {
                    return invalid("must have a chart or manifests");
                }
                Artifact::Addon(_) | Artifact::Hook(_)
                    if artifact.pins().iter().any(|it| it.size > limits::TEXT) =>
                {
                    return invalid("has a file over the limit of 16 MiB");
                }
                _ => {}
            }
        }
        Ok(())
    }
}
