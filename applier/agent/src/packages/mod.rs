//! Installs OS packages from the store, through a repository that exists only for that one command.

mod apt;
mod dnf;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::{Blob, PackageFormat};
use kbundle_protocol::Packages;

use crate::{command, files, store::Store};

const REPOSITORY: &str = "/run/kbundle-packages";

pub fn missing(packages: &Packages) -> Result<Vec<String>> {
    let (program, query) = match packages.format {
        PackageFormat::Deb => (
            "dpkg-query",
            ["--show", "--showformat", "${db:Status-Status} ${Package}\n"],
        ),
        PackageFormat::Rpm => ("rpm", ["--query", "--queryformat", "installed %{NAME}\n"]),
    };
    let mut ask = command::new(program);
    ask.args(query).args(&packages.names);
    // Both fail for a name that they do not know.
    let answer = command::attempt(ask)?.text;
    let is_missing = |name: &&String| {
        !answer
            .lines()
            .any(|line| line.strip_prefix("installed ") == Some(name))
    };
    Ok(packages.names.iter().filter(is_missing).cloned().collect())
}

pub fn install(store: &Store, packages: &Packages) -> Result<()> {
    let names = missing(packages)?;
    if names.is_empty() {
        return Ok(());
    }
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
            PackageFormat::Rpm => dnf::install(repository, &linked, &names),
        });
    files::remove(repository)?;
    installed.with_context(|| format!("installing {}", names.join(", ")))?;
    let left = missing(packages)?;
    ensure!(
        left.is_empty(),
        "the package manager did not install {}",
        left.join(", ")
    );
    Ok(())
}
