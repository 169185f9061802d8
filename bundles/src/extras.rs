//! What a lock holds besides programs and images: add-ons, OS packages, files and hooks.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use crate::{Audience, Blob, Digest, Platform, names};

/// A file that the bundle carries whole.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pinned {
    /// Upstream's URL, `oci://REPOSITORY`, `file:PATH`, `iso:PATH#MEMBER`, `kustomize:PATH`, or `ready:NAME` for values that kbundle holds.
    #[serde(deserialize_with = "names::line")]
    pub source: String,
    pub size: u64,
    pub digest: Digest,
}

impl Pinned {
    pub fn new(source: String, Blob { digest, size }: Blob) -> Self {
        Self {
            source,
            size,
            digest,
        }
    }

    pub fn blob(&self) -> Blob {
        Blob {
            digest: self.digest,
            size: self.size,
        }
    }
}

/// A Helm chart with its values, or Kubernetes manifests.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct Addon {
    #[serde(deserialize_with = "names::label")]
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "names::optional_label")]
    pub namespace: Option<String>,
    /// It takes the place of the default pod network.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pod_network: bool,
    /// It enforces NetworkPolicy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub network_policy: bool,
    /// Its pods may ask a registry for an image that their node has, even on a node that serves none itself.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub allow_pulls: bool,
    /// Names in it that the bundle need not carry.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(deserialize_with = "names::lines")]
    pub excluded: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chart: Option<Chart>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<Pinned>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<Pinned>,
    /// What its pod templates run. These and the mentions are noted so that checking the lock runs no program.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImageReference>,
    /// What looks like an image elsewhere in it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mentions: Vec<ImageReference>,
    /// What its CRDs add, as Helm's `--api-versions` takes it. Later charts may ask for these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(deserialize_with = "names::lines")]
    pub apis: Vec<String>,
}

impl Addon {
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    pub fn files(&self) -> impl Iterator<Item = &Pinned> {
        let chart = self.chart.iter().map(|chart| &chart.archive);
        chart.chain(&self.values).chain(&self.manifests)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chart {
    #[serde(deserialize_with = "names::word")]
    pub name: String,
    #[serde(deserialize_with = "names::word")]
    pub version: String,
    /// Absent for a local chart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(deserialize_with = "names::optional_line")]
    pub repository: Option<String>,
    pub archive: Pinned,
}

/// An image's name, and the object of an add-on that has it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub struct ImageReference {
    #[serde(deserialize_with = "names::line")]
    pub image: String,
    #[serde(deserialize_with = "names::line")]
    pub place: String,
    /// It is a driver's, whose operator may end the tag with the host's OS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub os_suffix: bool,
}

/// The packages for one release of a distribution on one platform, with all that they depend on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PackageSet {
    /// `ID:VERSION_ID`, as in `/etc/os-release`.
    #[serde(deserialize_with = "names::distribution")]
    pub distribution: String,
    pub platform: Platform,
    pub format: PackageFormat,
    #[serde(default, skip_serializing_if = "Audience::is_everyone")]
    pub only: Audience,
    /// The packages that hosts must have.
    #[serde(deserialize_with = "names::word_set")]
    pub names: BTreeSet<String>,
    /// The repositories, as the manifest gives them.
    #[serde(deserialize_with = "names::lines")]
    pub from: Vec<String>,
    /// Of the manifest's own keys, if it names any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keyring: Option<Digest>,
    #[serde(rename = "package")]
    pub packages: Vec<Package>,
}

impl PackageSet {
    /// `rocky:9` is for 9.4 too.
    pub fn suits(&self, distribution: &str) -> bool {
        distribution
            .strip_prefix(&self.distribution)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PackageFormat {
    Deb,
    Rpm,
}

impl fmt::Display for PackageFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Deb => "deb",
            Self::Rpm => "rpm",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    #[serde(deserialize_with = "names::word")]
    pub name: String,
    #[serde(deserialize_with = "names::line")]
    pub version: String,
    pub file: Pinned,
}

/// A file that hosts get.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteFile {
    #[serde(deserialize_with = "names::host_path")]
    pub to: String,
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "Audience::is_everyone")]
    pub only: Audience,
    pub content: Pinned,
}

/// Permissions, written in octal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mode(pub u32);

impl TryFrom<String> for Mode {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bits = u32::from_str_radix(&text, 8)
            .ok()
            .filter(|&bits| bits <= 0o7777 && text.len() >= 3);
        bits.map(Self)
            .ok_or("a mode is three or four octal digits, such as \"0644\"")
    }
}

impl From<Mode> for String {
    fn from(mode: Mode) -> Self {
        format!("{:04o}", mode.0)
    }
}

/// A script that each host runs once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteHook {
    #[serde(deserialize_with = "names::word")]
    pub name: String,
    pub when: When,
    #[serde(default, skip_serializing_if = "Audience::is_everyone")]
    pub only: Audience,
    pub script: Pinned,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum When {
    BeforePrepare,
    AfterJoin,
}

impl When {
    pub fn name(self) -> &'static str {
        match self {
            Self::BeforePrepare => "before-prepare",
            Self::AfterJoin => "after-join",
        }
    }
}
