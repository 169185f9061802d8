//! The files that a bundle gives a host, and its name.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Blob;
use kbundle_protocol::{Receipt, StoredFile};

use crate::{files, ledger, store::Store, systemd};

pub const HOSTNAME: &str = "/etc/hostname";

fn holds(file: &StoredFile) -> bool {
    let fits = |found: fs::Metadata| {
        found.is_file() && found.len() == file.blob.size && found.mode() & 0o7777 == file.mode
    };
    file.path.symlink_metadata().is_ok_and(fits)
        && File::open(&file.path)
            .and_then(Blob::of_reader)
            .is_ok_and(|found| found == file.blob)
}

fn dropped<'a>(receipt: &'a Receipt, wanted: &[StoredFile]) -> impl Iterator<Item = &'a PathBuf> {
    receipt
        .files
        .iter()
        .filter(|&path| wanted.iter().all(|file| file.path != *path))
}

pub fn changes(receipt: &Receipt, wanted: &[StoredFile]) -> Vec<String> {
    // The receipt is written last, so it also shows a run that was cut off before systemd had read a unit.
    let differing = wanted
        .iter()
        .filter(|file| !holds(file) || !receipt.files.contains(&file.path));
    let verb = |path| {
        if files::occupied(path) {
            "replace"
        } else {
            "create"
        }
    };
    let written = differing.map(|file| {
        format!(
            "{} {} ({:04o})",
            verb(&file.path),
            file.path.display(),
            file.mode
        )
    });
    written
        .chain(dropped(receipt, wanted).map(|path| format!("take back {}", path.display())))
        .collect()
}

pub fn place(store: &Store, wanted: &[StoredFile]) -> Result<()> {
    let receipt = ledger::read()?;
    for file in wanted.iter().filter(|file| !holds(file)) {
        ensure!(
            !file.path.is_dir(),
            "{} is a directory; give the file's whole path as `to`",
            file.path.display()
        );
        store.copy_out(file.blob, io::sink())?;
        ledger::claim([&*file.path])?;
        files::write_from(
            &file.path,
            File::open(store.blob(file.blob.digest))?,
            file.mode,
        )?;
        files::relabel([&*file.path])?;
    }
    dropped(&receipt, wanted).try_for_each(|path| ledger::release(path))?;
    let paths = || wanted.iter().map(|file| &file.path);
    if paths()
        .chain(&receipt.files)
        .any(|path| path.iter().any(|part| part == "systemd"))
    {
        systemd::reread()?;
    }
    ledger::update(|receipt| {
        receipt.files = paths().cloned().collect();
        Ok(())
    })
}

pub fn set_hostname(name: &str) -> Result<()> {
    ledger::claim([Path::new(HOSTNAME)])?;
    files::write(Path::new(HOSTNAME), format!("{name}\n").as_bytes(), 0o644)?;
    files::relabel([Path::new(HOSTNAME)])?;
    take_hostname()
}

/// Gives the kernel the name in the file, as a boot would.
pub fn take_hostname() -> Result<()> {
    let text = files::read_if_present(Path::new(HOSTNAME))?.unwrap_or_default();
    let name = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'));
    name.map_or(Ok(()), |name| {
        rustix::system::sethostname(name.as_bytes()).context("setting the hostname")
    })
}
