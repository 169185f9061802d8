//! The regular backups, and the room that they may take.

use std::time::Duration;

use anyhow::{Result, ensure};
use kbundle_protocol::{BackupPolicy, Maintenance, MakeBackup, backup::BackupReason};

use super::{Outcome, host_lock};
use crate::{
    backup::{
        self,
        directory::{BackupDirectory, is_regular},
    },
    host::facts,
    kube::{control_plane::ControlPlane, etcd::Etcd},
    store::Store,
};

pub fn attempt(store: &Store, settings: &Maintenance, host: &ControlPlane) -> Result<Outcome> {
    let policy = &settings.backups;
    let Some(pod) = host.etcd().filter(|_| policy.keep > 0) else {
        return Ok(Outcome::Settled);
    };
    let backups = BackupDirectory::of(store, policy.directory.clone(), host)?;
    let age = backups
        .list()?
        .last()
        .and_then(|it| it.name.time.elapsed().ok());
    if age.is_some_and(|age| age < Duration::from_secs(policy.interval)) {
        return make_room(&backups, policy, 0).map(|_| Outcome::Settled);
    }
    // It changes nothing, so it does not keep the lock.
    if host_lock()?.is_none() {
        return Ok(Outcome::WaitsFor("a run of kbundle to end"));
    }
    let etcd = Etcd::at(Etcd::own_address(pod)?)?;
    let Some(status) = etcd.status().ok().filter(|_| etcd.is_healthy()) else {
        return Ok(Outcome::WaitsFor("its etcd member to have a quorum"));
    };
    ensure!(
        make_room(&backups, policy, status.bytes)?,
        "{} has no room for {} MB, above what the kubelet needs free",
        backups.directory.display(),
        status.bytes / 1_000_000
    );
    let call = MakeBackup {
        reason: Some(BackupReason::Regular),
        directory: policy.directory.clone(),
        edits: None,
        patches: settings.patches.clone(),
        files: Default::default(),
        salvage: None,
    };
    eprintln!("wrote {}", backup::make(store, call)?.path.display());
    backups
        .prune(&BackupReason::Regular, policy.keep)
        .map(|()| Outcome::Settled)
}

/// Deletes the oldest regular backups, but never the last, until `bytes` fit. Returns whether they do.
fn make_room(backups: &BackupDirectory, policy: &BackupPolicy, bytes: u64) -> Result<bool> {
    let mut count = backups
        .list()?
        .iter()
        .filter(|it| is_regular(&it.name.reason))
        .count();
    loop {
        let space = facts::directory(backups.directory.clone())?;
        let is_here = |path| facts::directory(path).is_ok_and(|it| it.device == space.device);
        let is_watched = policy.watched.iter().cloned().any(is_here);
        // With a margin, so that the next image or log does not tip the node over.
        let reserve = if is_watched {
            policy.reserve.of(space.total_bytes) / 10 * 11
        } else {
            0
        };
        let fits = space.free_bytes >= reserve.saturating_add(bytes);
        if fits || count <= 1 {
            return Ok(fits);
        }
        count -= 1;
        backups.prune(&BackupReason::Regular, count)?;
    }
}
