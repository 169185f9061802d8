//! A backup that has been read and checked, as a restore uses it.

pub mod encryption;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Seek},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kbundle_bundles::{Blob, Digest};
use kbundle_planner::{
    kube::{ClusterState, Record},
    model::identity::ClusterIdentity,
};
use kbundle_protocol::{
    HostFile, Secret,
    backup::{Contents, PKI, Saved},
    paths,
};
use serde_json::Value;

/// A restore puts all of etcd's data in its data directory, wherever flags had put it.
fn drop_etcd_paths(saved: &mut Saved<Record>) {
    let applied = saved
        .record
        .as_mut()
        .map(|record| &mut record.applied.cluster);
    for config in applied
        .into_iter()
        .chain([&mut saved.cluster_configuration])
    {
        if let Some(Value::Array(flags)) = config.pointer_mut("/etcd/local/extraArgs") {
            flags.retain(|flag| flag["name"] != "data-dir" && flag["name"] != "wal-dir");
        }
    }
}

/// Where on a control plane a backup came from.
pub(crate) struct Origin {
    pub host: String,
    pub path: PathBuf,
    pub age: Age,
}

/// How a backup stands to the cluster's last data.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Age {
    /// It has just been made of the member's data, which has this revision.
    Fresh(u64),
    /// An unfinished restore made it, and then stopped the cluster.
    Last,
    /// The cluster may have changed since.
    Past,
}

/// A backup whose checksums have all held.
pub struct Backup {
    pub(crate) saved: Saved<Record>,
    pub(crate) snapshot: Blob,
    pub(crate) origin: Option<Origin>,
    /// By their paths on a control plane.
    files: BTreeMap<PathBuf, Secret>,
    file: File,
    snapshot_offset: u64,
}

impl Backup {
    /// `identities` are the files of the keys that may open an encrypted one.
    pub fn open(path: &Path, identities: &[PathBuf]) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("opening {}", path.display()))?;
        encryption::decrypted(file, identities)
            .and_then(Self::read)
            .with_context(|| format!("{} cannot be restored", path.display()))
    }

    pub(crate) fn read(mut file: File) -> Result<Self> {
        file.rewind()?;
        let Contents {
            mut saved,
            files,
            snapshot,
            snapshot_offset,
        } = Contents::read(&file)?;
        drop_etcd_paths(&mut saved);
        Ok(Self {
            origin: None,
            saved,
            snapshot,
            files,
            file,
            snapshot_offset,
        })
    }

    pub fn cluster(&self) -> &str {
        &self.saved.cluster
    }

    /// The data that a restore gives the cluster, in words.
    pub fn state_in_words(&self) -> String {
        match &self.origin {
            Some(Origin {
                host,
                age: Age::Fresh(_),
                ..
            }) => format!("all that {host} has"),
            _ => format!("how it was at {}", self.saved.created),
        }
    }

    fn age(&self) -> Age {
        self.origin.as_ref().map_or(Age::Past, |it| it.age)
    }

    /// Whether it has just been made of a member's own data.
    pub(crate) fn is_a_members_data(&self) -> bool {
        matches!(self.age(), Age::Fresh(_))
    }

    /// Whether the cluster may have changed after it was made.
    pub(crate) fn is_from_the_past(&self) -> bool {
        self.age() == Age::Past
    }

    pub(crate) fn effect(&self) -> String {
        format!("the cluster goes back to {}", self.state_in_words())
    }

    /// For a plan's digest. Two snapshots of the same data differ.
    pub(crate) fn fingerprint(&self) -> String {
        match self.age() {
            Age::Fresh(revision) => revision.to_string(),
            Age::Last | Age::Past => self.snapshot.digest.to_string(),
        }
    }

    pub(crate) fn ca(&self) -> &str {
        self.files
            .get(Path::new(paths::CLUSTER_CA))
            .map_or("", Secret::expose)
    }

    /// Which cluster this is a backup of. A cluster's ID starts as the digest of its key for service accounts.
    pub(crate) fn identity(&self) -> ClusterIdentity<'_> {
        let key = self.files.get(Path::new(paths::SERVICE_ACCOUNT_KEY));
        ClusterIdentity {
            ca: self.ca(),
            id: self
                .saved
                .cluster_id
                .or(key.map(|key| Digest::of(key.expose()))),
        }
    }

    /// The cluster's settings, without its nodes.
    pub(crate) fn state(&self) -> ClusterState {
        ClusterState {
            ca: self.ca().to_owned(),
            config: self.saved.cluster_configuration.clone(),
            server: self.saved.server.clone(),
            record: self.saved.record.clone(),
            ..ClusterState::default()
        }
    }

    pub(crate) fn pki(&self) -> Vec<HostFile> {
        self.host_files(true)
    }

    /// What the control plane's components mount, such as the key that Secrets are encrypted with.
    pub(crate) fn mounted_files(&self) -> Vec<HostFile> {
        self.host_files(false)
    }

    fn host_files(&self, pki: bool) -> Vec<HostFile> {
        let files = self
            .files
            .iter()
            .filter(|(path, _)| PKI.iter().any(|known| path.as_path() == Path::new(known)) == pki);
        files
            .map(|(path, text)| HostFile::private(path, text.expose().to_owned()))
            .collect()
    }

    pub(crate) fn snapshot_piece(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut piece = vec![0; length.min(self.snapshot.size.saturating_sub(offset)) as usize];
        self.file
            .read_exact_at(&mut piece, self.snapshot_offset + offset)?;
        Ok(piece)
    }
}
