//! Gives kubeadm's files and etcd's data the modes and the owner that the CIS benchmark asks for.

use std::{
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result};

use super::kubeadm::output;
use crate::{
    host::{command, files},
    state::{baseline, receipt},
};

pub fn restrict(etcd: Option<&Path>) -> Result<()> {
    // A bundle's file keeps the mode that the manifest gives it.
    let placed = receipt::read()?.files;
    for path in output().filter(|path| path.is_file() && !placed.contains(path)) {
        let restricted = files::if_present(std::fs::set_permissions(
            &path,
            PermissionsExt::from_mode(0o600),
        ));
        restricted.with_context(|| format!("restricting {}", path.display()))?;
    }
    etcd.map_or(Ok(()), |directory| chown_to_user("etcd", directory))
}

fn chown_to_user(user: &str, directory: &Path) -> Result<()> {
    if command::run("id", &[user]).is_err() {
        let flags = [
            "--system",
            "--user-group",
            "--no-create-home",
            "--shell",
            "/sbin/nologin",
            user,
        ];
        baseline::note_new_user(user)?;
        command::run("useradd", &flags)?;
    }
    let id = |flag| anyhow::Ok(command::run("id", &[flag, user])?.trim().parse::<u32>()?);
    chown_all(directory, id("-u")?, id("-g")?)
        .with_context(|| format!("giving {} to {user}", directory.display()))
}

fn chown_all(path: &Path, user: u32, group: u32) -> std::io::Result<()> {
    let Some(found) = files::if_present(path.symlink_metadata())? else {
        return Ok(());
    };
    if (found.uid(), found.gid()) != (user, group) {
        files::if_present(std::os::unix::fs::lchown(path, Some(user), Some(group)))?;
    }
    let inside = if found.is_dir() {
        files::entries(path)
    } else {
        Vec::new()
    };
    inside
        .iter()
        .try_for_each(|path| chown_all(path, user, group))
}
