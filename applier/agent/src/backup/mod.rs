//! Makes a backup from this control plane's own etcd member and files.

mod copy;
pub mod description;
pub mod directory;

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, BufWriter},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use directory::BackupDirectory;
use kbundle_bundles::Hasher;
use kbundle_protocol::{
    BackupPiece, MakeBackup, ReadBackup, Secret,
    backup::{Contents, NeededFiles, NewBackup, Saved, Writer},
};

use crate::{
    host::files,
    kube::{control_plane::ControlPlane, etcd::Etcd},
    reset::mounts,
    store::Store,
};

/// Where a backup lies until it has been fetched.
pub fn in_transit(store: &Store) -> PathBuf {
    store.backups().join(".in-transit")
}

pub fn make(store: &Store, call: MakeBackup) -> Result<NewBackup> {
    let (host, began) = (ControlPlane::find()?, SystemTime::now());
    let pod = host.etcd().context("it runs no etcd")?;
    let address = Etcd::own_address(pod)?;
    let mut etcd = Etcd::at(address)?;
    let mut _copy = None;
    match &call.salvage {
        // A member that is cut off from the quorum would give old data without complaint.
        None => ensure!(etcd.is_healthy(), "its etcd member has no quorum"),
        Some(_) if etcd.get("/").is_ok() => {}
        Some(containerd) => {
            etcd = Etcd::at(
                _copy
                    .insert(copy::start(store, containerd, pod, address.ip())?)
                    .address,
            )?
        }
    }
    let revision = etcd.status()?.revision;
    let saved = description::read(&host, &etcd, &call, began)?;
    let files = read_files(&host, call.files)?;

    let backups = BackupDirectory::of(store, call.directory, &host)?;
    let (path, unchecked) = match &call.reason {
        Some(reason) => (
            backups.path(began, revision, reason.clone()),
            backups.unchecked(reason),
        ),
        None => (in_transit(store), in_transit(store)),
    };
    let directory = path.parent().unwrap_or(&path);
    let finish = || {
        ensure_mounted(directory)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        let checked = write(&unchecked, &etcd, &saved, &files)?;
        fs::rename(&unchecked, &path)?;
        files::sync(directory)?;
        anyhow::Ok(checked)
    };
    let (contents, file) = finish()
        .inspect_err(|_| _ = fs::remove_file(&unchecked))
        .with_context(|| format!("writing {}", path.display()))?;
    if let Some(reason) = call.reason.as_ref().filter(|it| !directory::is_regular(it)) {
        backups.prune(reason, directory::SPECIAL)?;
    }
    Ok(NewBackup {
        path,
        file,
        saved,
        snapshot: contents.snapshot,
        files: contents.files.into_keys().collect(),
        revision,
    })
}

/// Backups under a mount point would fill the wrong disk, and be hidden once it is mounted.
fn ensure_mounted(directory: &Path) -> Result<()> {
    let table = files::if_present(fs::read("/etc/fstab")).context("reading /etc/fstab")?;
    for point in
        mounts::listed_in(&table.unwrap_or_default()).filter(|it| directory.starts_with(it))
    {
        let is_mounted = point
            .canonicalize()
            .map_or(Ok(false), |it| mounts::is_mount(&it))?;
        ensure!(
            is_mounted,
            "{} is in /etc/fstab, and is not mounted",
            point.display()
        );
    }
    Ok(())
}

/// Returns what was read back.
fn write(
    path: &Path,
    etcd: &Etcd,
    saved: &Saved,
    files: &BTreeMap<String, Secret>,
) -> Result<(Contents, kbundle_bundles::Blob)> {
    files::remove(path)?;
    let file = File::options()
        .create_new(true)
        .write(true)
        .mode(0o600)
        .open(path)?;
    let (size, pieces) = etcd.snapshot()?;
    let mut writer = Writer::begin(BufWriter::new(&file), saved, files, size)?;
    for piece in pieces {
        writer.write(&piece?)?;
    }
    writer.finish()?;
    file.sync_all()?;
    let mut reader = Hasher::new(File::open(path)?);
    let contents = Contents::read(&mut reader).context("reading it back")?;
    io::copy(&mut reader, &mut io::sink())?;
    Ok((contents, reader.finish().0))
}

/// Adds the host's own to those that only others use.
fn read_files(
    host: &ControlPlane,
    mut files: BTreeMap<String, Secret>,
) -> Result<BTreeMap<String, Secret>> {
    let mut needed = NeededFiles::of(host.components.values());
    while let Some(path) = needed.next_path() {
        let name = path.display().to_string();
        let text = files::read_if_present(&path)?
            .with_context(|| format!("it has no {name}, which a restore needs"))?;
        needed.follow(&text);
        files.insert(name, text.into());
    }
    Ok(files)
}

pub fn read(call: &ReadBackup) -> Result<BackupPiece> {
    let file =
        File::open(&call.path).with_context(|| format!("opening {}", call.path.display()))?;
    let size = file.metadata()?.len();
    let mut bytes = vec![0; call.length.min(size.saturating_sub(call.offset)) as usize];
    file.read_exact_at(&mut bytes, call.offset)?;
    Ok(BackupPiece {
        size,
        base64: BASE64_STANDARD.encode(bytes).into(),
    })
}
