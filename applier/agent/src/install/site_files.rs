//! The files that a bundle gives a host, and its name.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use kbundle_bundles::Blob;
use kbundle_protocol::{Findings, Receipt, StoredFile, paths};

use crate::{
    host::{facts, files, systemd},
    state::receipt,
    store::Store,
};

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

/// Notes what [`place`] would do.
pub fn survey(receipt: &Receipt, wanted: &[StoredFile], findings: &mut Findings) -> Result<()> {
    // The receipt is written last, so it also shows a run that was cut off before systemd had read a unit.
    let differing = wanted
        .iter()
        .filter(|file| !holds(file) || !receipt.files.contains(&file.path));
    for StoredFile { path, blob, mode } in differing {
        let verb = if files::occupied(path) {
            "replace"
        } else {
            "create"
        };
        findings
            .file_changes
            .push(format!("{verb} {} ({mode:04o})", path.display()));
        findings.changed_files.push(path.clone());
        findings.writes.push((
            facts::directory(path.parent().unwrap_or(path).into())?,
            blob.size,
        ));
    }
    for path in dropped(receipt, wanted) {
        findings.drops_files = true;
        findings
            .file_changes
            .push(format!("take back {}", path.display()));
        findings.changed_files.push(path.clone());
    }
    // A copy for the checkpoint, and for good if it is the site's own.
    let copies = |path: &PathBuf| {
        let count = if receipt.paths.contains_key(path) {
            1
        } else {
            2
        };
        count * path.symlink_metadata().map_or(0, |found| found.len())
    };
    let bytes = findings.changed_files.iter().map(copies).sum();
    findings
        .writes
        .push((facts::directory(paths::STATE.into())?, bytes));
    Ok(())
}

pub fn place(store: &Store, wanted: &[StoredFile]) -> Result<()> {
    let receipt = receipt::read()?;
    for file in wanted.iter().filter(|file| !holds(file)) {
        ensure!(
            !file.path.is_dir(),
            "{} is a directory; give the file's whole path as `to`",
            file.path.display()
        );
        store.copy_out(file.blob, io::sink())?;
        receipt::claim([&*file.path])?;
        files::write_from(
            &file.path,
            File::open(store.blob(file.blob.digest))?,
            file.mode,
        )?;
        files::relabel([&*file.path])?;
    }
    dropped(&receipt, wanted).try_for_each(|path| receipt::release(path))?;
    let paths = || wanted.iter().map(|file| &file.path);
    if paths()
        .chain(&receipt.files)
        .any(|path| path.iter().any(|part| part == "systemd"))
    {
        systemd::reread()?;
    }
    receipt::update(|receipt| {
        receipt.files = paths().cloned().collect();
        Ok(())
    })
}

pub fn set_hostname(name: &str) -> Result<()> {
    receipt::claim([Path::new(HOSTNAME)])?;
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
