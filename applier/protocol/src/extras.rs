//! What a host gets besides programs and images.

use std::path::PathBuf;

use kbundle_bundles::{Blob, PackageFormat};
use serde::{Deserialize, Serialize};

use crate::Secret;

/// A file of the bundle, and its place on the host.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredFile {
    pub path: PathBuf,
    pub blob: Blob,
    pub mode: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Packages {
    pub format: PackageFormat,
    /// Those that the host must have. Where several share a name, the highest version counts.
    pub named: Vec<NamedPackage>,
    /// Those, and all that they depend on.
    pub files: Vec<Blob>,
    /// Where the host keeps the files, once they have arrived.
    pub store: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NamedPackage {
    pub name: String,
    /// As the lock has it. An RPM's comes from its file's name, which lacks the epoch.
    pub version: String,
    pub file: Blob,
}

/// What Helm or kubectl printed. Either part may hold secrets.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Printed {
    pub success: bool,
    pub output: Secret,
    pub errors: Secret,
}
