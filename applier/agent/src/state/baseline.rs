//! How kbundle found the host, in what the receipt does not cover: the things that kubeadm, the kubelet and the runtime change.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::Result;
use kbundle_protocol::{Stored, paths};
use serde::{Deserialize, Serialize};

use crate::host::files;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
pub struct Baseline {
    /// The directories that were looked at.
    pub watched: BTreeSet<PathBuf>,
    /// Those of them that existed, with their entries and ancestors.
    pub existing: BTreeSet<PathBuf>,
    /// It was in a cluster, so what a node leaves behind goes although it was there.
    pub was_node: bool,
    pub had_bridge: bool,
    pub sysctls: BTreeMap<String, String>,
    pub swap: Vec<PathBuf>,
    pub enabled_units: Vec<String>,
    pub nft_tables: Vec<String>,
    /// Those that kbundle has added since.
    pub new_users: BTreeSet<String>,
    /// Outlives the manifest that names it.
    pub etcd_data: Option<PathBuf>,
    /// It stands for one that was damaged or deleted, and knows nothing of what was there before.
    pub is_lost: bool,
}

impl Stored for Baseline {
    const FORMAT: u32 = 1;
}

pub fn location() -> PathBuf {
    Path::new(paths::STATE).join("baseline.json")
}

/// The host's baseline. `None` until a program has been installed.
pub fn read() -> Result<Option<Baseline>> {
    let lost = || Baseline {
        is_lost: true,
        had_bridge: true,
        ..Baseline::default()
    };
    let stored = files::read_unless_damaged(&location())?;
    Ok(stored.or_else(|| files::occupied(Path::new(paths::CURRENT)).then(lost)))
}

pub fn update(change: impl FnOnce(&mut Baseline)) -> Result<()> {
    let mut baseline = read()?.unwrap_or_default();
    change(&mut baseline);
    files::write_versioned(&location(), &baseline)
}

pub fn note_new_user(name: &str) -> Result<()> {
    update(|baseline| {
        baseline.new_users.insert(name.to_owned());
    })
}

/// Takes the baseline before the first installation. Later ones only add directories that are new to it.
pub fn note(directories: &[PathBuf], take: fn() -> Result<Baseline>) -> Result<()> {
    let mut baseline = read()?.map_or_else(take, Ok)?;
    if baseline.is_lost {
        return Ok(());
    }
    let usual = LOG_DIRECTORIES
        .iter()
        .chain(&SHARED_DIRECTORIES)
        .map(PathBuf::from);
    let watched = baseline.watched.len();
    usual
        .chain(directories.iter().cloned())
        .for_each(|directory| baseline.watch(directory));
    if baseline.watched.len() == watched {
        return Ok(());
    }
    files::write_versioned(&location(), &baseline)
}

impl Baseline {
    fn watch(&mut self, directory: PathBuf) {
        if !self.watched.contains(&directory) {
            let ancestors = directory.ancestors().filter(|path| files::occupied(path));
            self.existing.extend(
                ancestors
                    .map(Path::to_owned)
                    .chain(files::entries(&directory)),
            );
            self.watched.insert(directory);
        }
    }

    /// Whether a path was there, or may have been.
    pub fn had(&self, path: &Path) -> bool {
        self.is_lost || self.existing.contains(path)
    }

    /// Known not to have been there. Of a path that nobody looked at, nothing is known.
    pub fn is_new(&self, path: &Path) -> bool {
        let covers =
            |watched: &PathBuf| watched.starts_with(path) || path.parent() == Some(watched);
        self.watched.iter().any(covers) && !self.existing.contains(path)
    }
}

pub const LOG_DIRECTORIES: [&str; 3] = [
    "/var/log/containers",
    "/var/log/kubernetes",
    "/var/log/pods",
];

/// Others may have put files in these since, so only new directories that are empty go.
pub const SHARED_DIRECTORIES: [&str; 13] = [
    "/etc/cni",
    paths::CNI_CONFIGS,
    "/etc/containerd",
    "/etc/kubernetes",
    // The kubelet makes this and /lib/modules for the mounts of kubeadm's pods.
    "/etc/ssl/certs",
    "/lib/modules",
    "/opt/cni",
    "/opt/containerd",
    "/run/cni",
    "/run/containerd",
    "/usr/libexec/kubernetes",
    "/var/lib/cni",
    paths::KUBELET,
];

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_what_was_seen_to_be_absent_is_new() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        fs::create_dir_all(path("data/theirs")).unwrap();
        let mut baseline = Baseline::default();
        baseline.watch(path("data"));
        baseline.watch(path("made/kubelet"));
        for new in ["data/pods", "made", "made/kubelet", "made/kubelet/pods"] {
            assert!(baseline.is_new(&path(new)), "{new}");
        }
        for old in ["", "data", "data/theirs", "data/theirs/file", "elsewhere"] {
            assert!(!baseline.is_new(&path(old)), "{old}");
        }
    }
}
