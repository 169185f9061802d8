//! Installs OS packages from the store, through a repository that exists only for that one command.

mod apt;
mod dnf;
mod dpkg;
mod lacking;
pub mod rpm;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Blob, PackageFormat};
use kbundle_protocol::Packages;

use crate::{host::files, store::Store};

const REPOSITORY: &str = "/run/kbundle-packages";

/// The named packages that the host lacks or has below the locked version, each with its versions.
pub fn missing(packages: &Packages) -> Result<Vec<String>> {
    Ok(lacking::find(packages)?
        .iter()
        .map(ToString::to_string)
        .collect())
}

pub fn install(store: &Store, packages: &Packages) -> Result<()> {
    let lacking = lacking::find(packages)?;
    if lacking.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = lacking.iter().map(|it| it.name.to_owned()).collect();
    let repository = Path::new(REPOSITORY);
    files::remove(repository)?;
    fs::create_dir(repository)?;
    let link = |&blob: &Blob| -> Result<(PathBuf, Blob)> {
        store.copy_out(blob, io::sink())?;
        let name = PathBuf::from(format!("{}.{}", blob.digest.hex(), packages.format));
        std::os::unix::fs::symlink(store.blob(blob.digest), repository.join(&name))?;
        Ok((name, blob))
    };
    let installed = packages
        .files
        .iter()
        .map(link)
        .collect::<Result<Vec<_>>>()
        .and_then(|linked| match packages.format {
            PackageFormat::Deb => apt::install(repository, &linked, &names),
            PackageFormat::Rpm => dnf::install(repository, &linked, &lacking),
        });
    files::remove(repository)?;
    installed.with_context(|| format!("installing {}", names.join(", ")))?;
    files::sync_system()?;
    let left = missing(packages)?;
    ensure!(
        left.is_empty(),
        "the package manager did not install {}; lift any pin or exclusion that the host has for it",
        left.join(", ")
    );
    Ok(())
}

/// Estimates the room that packages take, since a package's file does not say until it has arrived.
pub fn installed_bytes(set: &Packages) -> u64 {
    3 * set.files.iter().map(|file| file.size).sum::<u64>()
}
