//! This node's backups in their directory, which other nodes, other clusters and the site may use too.

use std::{fs, mem::discriminant, path::PathBuf, time::SystemTime};

use anyhow::{Context, Result};
use kbundle_protocol::{
    ListBackups,
    backup::{BackupReason, Name, StoredBackup},
};

use super::description::cluster_id;
use crate::{host::files, kube::control_plane::ControlPlane, store::Store};

/// How many it keeps from before upgrades, and how many from recoveries.
pub const SPECIAL: usize = 3;

pub struct BackupDirectory {
    pub directory: PathBuf,
    cluster: String,
    node: String,
    /// `None` is any.
    id: Option<String>,
}

pub fn is_regular(reason: &BackupReason) -> bool {
    *reason == BackupReason::Regular
}

pub fn list(store: &Store, call: &ListBackups) -> Result<Vec<StoredBackup>> {
    let directory = call.directory.clone();
    let backups = match ControlPlane::find() {
        Ok(host) => BackupDirectory::of(store, directory, &host)?,
        Err(_) => BackupDirectory {
            directory: directory.unwrap_or(store.backups()),
            cluster: call.cluster.clone(),
            node: call.node.clone(),
            id: None,
        },
    };
    backups.list()
}

impl BackupDirectory {
    pub fn of(store: &Store, directory: Option<PathBuf>, host: &ControlPlane) -> Result<Self> {
        let cluster = host
            .membership
            .cluster_name()
            .unwrap_or(kbundle_protocol::DEFAULT_CLUSTER_NAME);
        Ok(Self {
            directory: directory.unwrap_or(store.backups()),
            // An adopted cluster's name can be any text.
            cluster: cluster.replace(['_', '/'], "-"),
            node: host.membership.node.clone(),
            id: Some(cluster_id(host)?.short()),
        })
    }

    pub fn path(&self, time: SystemTime, revision: u64, reason: BackupReason) -> PathBuf {
        let name = Name {
            cluster: self.cluster.clone(),
            node: self.node.clone(),
            time,
            id: self.id.clone().unwrap_or_default(),
            revision,
            reason,
        };
        self.directory.join(name.to_string())
    }

    /// Where one is written. The next replaces what a cut has left, and the service does not share it with a run.
    pub fn unchecked(&self, reason: &BackupReason) -> PathBuf {
        let writer = if is_regular(reason) { "service" } else { "run" };
        self.directory
            .join(format!(".{}_{}_{writer}", self.cluster, self.node))
    }

    /// Oldest first. Any that are dated in the future count as the oldest, since the clock was wrong then.
    pub fn list(&self) -> Result<Vec<StoredBackup>> {
        files::if_present(fs::read_dir(&self.directory))
            .with_context(|| format!("reading {}", self.directory.display()))?;
        let is_own = |name: &Name| {
            name.node == self.node
                && self
                    .id
                    .as_ref()
                    .map_or(name.cluster == self.cluster, |id| *id == name.id)
        };
        let kept = |path: PathBuf| {
            Some(StoredBackup {
                name: Name::parse(files::name_of(&path)).filter(is_own)?,
                path,
            })
        };
        let mut all = Vec::from_iter(files::entries(&self.directory).into_iter().filter_map(kept));
        let now = SystemTime::now();
        all.sort_unstable_by_key(|it| (it.name.time <= now, it.name.time));
        Ok(all)
    }

    /// Deletes all but the newest `keep` of an occasion's kind.
    pub fn prune(&self, reason: &BackupReason, keep: usize) -> Result<()> {
        let alike = self
            .list()?
            .into_iter()
            .filter(|it| discriminant(&it.name.reason) == discriminant(reason));
        alike
            .rev()
            .skip(keep)
            .try_for_each(|it| files::remove(&it.path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_takes_only_this_nodes_oldest_of_one_kind() {
        let directory = tempfile::tempdir().unwrap();
        let staying = [
            "edge_cp1_20200101T000000Z_aaaa_7_before-v1.34.3.backup",
            "edge_cp1_20200101T000000Z_bbbb_7.backup",
            "edge_cp1_20210101T000000Z_aaaa_7.backup",
            "edge_cp1_20220101T000000Z_aaaa_7.backup",
            "edge_cp2_20200101T000000Z_aaaa_7.backup",
            "own.backup",
        ];
        let going = [
            "edge_cp1_20200101T000000Z_aaaa_7.backup",
            "edge_cp1_29990101T000000Z_aaaa_7.backup",
            "kubernetes_cp1_20190101T000000Z_aaaa_7.backup",
        ];
        staying
            .iter()
            .chain(&going)
            .for_each(|name| fs::write(directory.path().join(name), "").unwrap());
        let backups = BackupDirectory {
            directory: directory.path().into(),
            cluster: "edge".into(),
            node: "cp1".into(),
            id: Some("aaaa".into()),
        };
        backups.prune(&BackupReason::Regular, 2).unwrap();
        let left = files::entries(directory.path());
        assert_eq!(
            Vec::from_iter(left.iter().map(|it| files::name_of(it))),
            staying
        );
    }
}
