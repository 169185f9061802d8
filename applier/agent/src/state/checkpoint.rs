//! Copies of what a change to a working node replaces, so that the node can go back.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kbundle_protocol::{Receipt, Stored, Unfinished, paths};
use serde::{Deserialize, Serialize};

use super::receipt;
use crate::{
    host::{files, systemd},
    store,
};

#[derive(Serialize, Deserialize)]
pub struct Saved {
    receipt: Receipt,
    /// The copy of each that existed is named for its place in this list.
    paths: Vec<PathBuf>,
}

impl Stored for Saved {
    const FORMAT: u32 = 1;
}

pub fn root() -> PathBuf {
    Path::new(paths::STATE).join("checkpoints")
}

fn directory(change: Unfinished) -> PathBuf {
    let name = match change {
        Unfinished::Adoption => "adoption",
        Unfinished::ControlPlane => "control-plane",
        Unfinished::Settings => "settings",
        Unfinished::Programs => "programs",
        Unfinished::Return => "return",
        Unfinished::Containerd => "containerd",
        Unfinished::Kubelet => "kubelet",
        Unfinished::Files => "files",
        Unfinished::Rejoin => "rejoin",
        Unfinished::Address => "address",
    };
    root().join(name)
}

fn list(change: Unfinished) -> PathBuf {
    directory(change).join("list.json")
}

fn read(change: Unfinished) -> Result<Saved> {
    files::read_versioned(&list(change))?.context("the host has no checkpoint")
}

pub fn take(change: Unfinished, paths: &[PathBuf]) -> Result<()> {
    let (receipt, directory) = (receipt::read()?, directory(change));
    if receipt.unfinished.contains(&change) {
        if paths.is_empty() && !files::occupied(&list(change)) {
            return Ok(());
        }
        // kubeadm moves a manifest away before it puts the new one there, and may have been cut off in between.
        // It writes certificates in place, each with a new key.
        let is_lost = |path: &Path| !files::occupied(path) || store::length(path) == Some(0);
        let copy = |place: usize| directory.join(place.to_string());
        let mut saved = Vec::from_iter(read(change)?.paths.into_iter().enumerate());
        saved.retain(|(place, _)| files::occupied(&copy(*place)));
        // The lost one comes last, so that this too can be cut off.
        for (lost_place, lost) in saved.iter().filter(|(_, path)| is_lost(path)) {
            let is_partner = |path: &Path| {
                path != lost
                    && ["crt", "key"]
                        .iter()
                        .any(|it| lost.with_extension(it) == path)
            };
            for (place, path) in saved.iter().filter(|(_, path)| is_partner(path)) {
                receipt::copy_as_is(&copy(*place), path)?;
            }
            receipt::copy_as_is(&copy(*lost_place), lost)?;
        }
        return Ok(());
    }
    files::remove(&directory)?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&directory)?;
    for (place, path) in paths
        .iter()
        .enumerate()
        .filter(|(_, path)| files::occupied(path))
    {
        receipt::copy_as_is(path, &directory.join(place.to_string()))
            .with_context(|| format!("keeping a copy of {}", path.display()))?;
    }
    files::write_versioned(
        &list(change),
        &Saved {
            receipt,
            paths: paths.to_vec(),
        },
    )?;
    receipt::update(|receipt| {
        receipt.unfinished.insert(change);
        Ok(())
    })
}

pub fn roll_back(change: Unfinished, units: &[String]) -> Result<()> {
    let Saved {
        receipt: before,
        paths,
    } = read(change)?;
    for (place, path) in paths.iter().enumerate() {
        match directory(change).join(place.to_string()) {
            copy if files::occupied(&copy) => receipt::copy_as_is(&copy, path)?,
            _ => files::remove(path)?,
        }
    }
    files::relabel(paths.iter().map(PathBuf::as_path))?;
    if !units.is_empty() || change == Unfinished::Files {
        systemd::reread()?;
    }
    units.iter().try_for_each(|unit| systemd::restart(unit))?;
    receipt::update(|receipt| {
        receipt.roll_back(change, before, &paths);
        Ok(())
    })
}

pub fn release(change: Unfinished) -> Result<()> {
    if let Ok(began) = list(change).metadata().and_then(|found| found.modified())
        && change == Unfinished::ControlPlane
    {
        // `kubeadm upgrade` leaves a copy of etcd's data each time. kbundle has a snapshot instead.
        let is_kubeadms = |path: &&PathBuf| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"kubeadm-backup-etcd"))
                && path
                    .metadata()
                    .and_then(|found| found.modified())
                    .is_ok_and(|made| made >= began)
        };
        let left = files::entries(&Path::new(paths::KUBERNETES).join("tmp"));
        left.iter()
            .filter(is_kubeadms)
            .try_for_each(|path| files::remove(path))?;
    }
    receipt::update(|receipt| {
        receipt.unfinished.remove(&change);
        Ok(())
    })?;
    files::remove(&directory(change))
}
