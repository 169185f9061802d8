//! A manifest with every value checked.

use std::collections::{BTreeMap, BTreeSet};

use kbundle_bundles::{Digest, Platform};
use semver::Version;

use super::{
    AddonRequest, FileRequest, HookRequest, ImageRequest, KubernetesVersion, PackageRequest,
    Program,
};
use crate::Source;

/// A manifest that has passed every check that needs no network.
#[derive(Debug, Clone)]
pub struct Manifest {
    /// The file, which relative paths start from.
    pub source: Source,
    /// Its text as a bundle carries it: without comments, and with the images of its lists.
    pub carried: String,
    pub name: String,
    pub version: String,
    pub platforms: BTreeSet<Platform>,
    pub kubernetes: KubernetesVersion,
    /// Replaces the tag of the etcd image that kubeadm asks for.
    pub etcd: Option<String>,
    /// The programs to carry. Those without a version take a default, or Kubernetes's.
    pub programs: BTreeMap<Program, Option<Version>>,
    pub sources: BTreeMap<Program, ProgramSource>,
    /// For the images that do not say.
    pub original_layers: bool,
    pub images: Vec<ImageRequest>,
    pub lvscare: Option<ImageRequest>,
    pub addons: Vec<AddonRequest>,
    pub packages: Vec<PackageRequest>,
    pub files: Vec<FileRequest>,
    pub hooks: Vec<HookRequest>,
}

/// Where a program comes from, if not from upstream.
#[derive(Debug, Clone)]
pub struct ProgramSource {
    /// A [`Location`](super::Location), with `{arch}` and `{version}` still to [`expand`](super::expand).
    pub from: String,
    pub digests: BTreeMap<Platform, Digest>,
}
