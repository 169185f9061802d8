//! File changes that a power cut leaves either undone or whole.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use kbundle_protocol::{Stored, Unreadable};
use rustix::fs::{MemfdFlags, memfd_create};

use super::command;

pub fn read_if_present(path: &Path) -> Result<Option<String>> {
    if_present(fs::read_to_string(path)).with_context(|| format!("reading {}", path.display()))
}

pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Unlike `Path::exists`, true for a dangling link.
pub fn occupied(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

pub fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    write_from(path, bytes, mode)
}

pub fn write_from(path: &Path, content: impl io::Read, mode: u32) -> Result<()> {
    write_as(path, content, mode, None)
}

/// `owner` is a user and a group.
pub fn write_as(
    path: &Path,
    mut content: impl io::Read,
    mode: u32,
    owner: Option<(u32, u32)>,
) -> Result<()> {
    replace(path, |temporary| {
        let mut file = File::options()
            .create_new(true)
            .write(true)
            .mode(0o600)
            .open(temporary)?;
        io::copy(&mut content, &mut file)?;
        file.flush()?;
        // First, since a change of owner clears the set-ID bits.
        owner.map_or(Ok(()), |(user, group)| {
            fchown(&file, Some(user), Some(group))
        })?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()
    })
}

/// Replaces a file's content through any link, and keeps its owner, mode and label.
pub fn rewrite(path: &Path, bytes: &[u8]) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let found = target.metadata().ok();
    let mode = found.as_ref().map_or(0o644, |it| it.mode() & 0o7777);
    write_as(&target, bytes, mode, found.map(|it| (it.uid(), it.gid())))?;
    relabel([&*target])
}

pub fn link(path: &Path, target: &Path) -> Result<()> {
    replace(path, |temporary| symlink(target, temporary))
}

/// Ends the name of a file that is being written.
pub const UNFINISHED: &str = ".kbundle-new";

fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    let directory = path.parent().unwrap_or(path);
    // The leading dot hides it from the kubelet, which reads everything else among its manifests.
    let name = path.file_name().unwrap_or_default().display();
    let temporary = directory.join(format!(".{name}{UNFINISHED}"));
    let result = (|| {
        let made = directory.ancestors().take_while(|it| !occupied(it)).last();
        fs::create_dir_all(directory)?;
        made.map_or(Ok(()), |it| relabel([it]).map_err(io::Error::other))?;
        if_present(fs::remove_file(&temporary))?;
        make(&temporary)?;
        fs::rename(&temporary, path)?;
        sync(directory)
    })();
    if result.is_err() {
        // The first error is the one to report, and the next attempt removes this anyway.
        fs::remove_file(&temporary).ok();
    }
    result.with_context(|| format!("writing {}", path.display()))
}

pub fn remove(path: &Path) -> Result<()> {
    let is_directory = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    let result = if is_directory {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };
    if_present(result).with_context(|| format!("removing {}", path.display()))?;
    Ok(())
}

/// Its name, or for a file that was left half-written the name that it was to get.
pub fn final_name(path: &Path) -> &str {
    let name = name_of(path);
    name.strip_prefix('.')
        .and_then(|rest| rest.strip_suffix(UNFINISHED))
        .unwrap_or(name)
}

pub fn name_of(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// A directory's entries, sorted. Empty if it cannot be read.
pub fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort_unstable();
    paths
}

/// A file for a child to read at [`path_of`], which ends with this process.
pub fn in_memory(content: impl AsRef<[u8]>) -> Result<File> {
    let mut file = File::from(memfd_create("kbundle", MemfdFlags::CLOEXEC)?);
    file.write_all(content.as_ref())?;
    Ok(file)
}

pub fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Syncs the system's own file systems, before a receipt vouches for what other programs wrote or deleted there.
pub fn sync_system() -> io::Result<()> {
    let open = |path| File::open(path).ok();
    for directory in ["/", "/etc", "/opt", "/usr", "/var/lib"]
        .into_iter()
        .filter_map(open)
    {
        rustix::fs::syncfs(directory)?;
    }
    Ok(())
}

pub fn has_selinux() -> bool {
    Path::new("/sys/fs/selinux/enforce").exists()
}

/// Gives files the labels that the site's SELinux policy has for their paths.
pub fn relabel<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    if !has_selinux() || command::find("restorecon").is_none() {
        return Ok(());
    }
    let mut restorecon = command::new("restorecon");
    restorecon.arg("-Ri").args(paths);
    command::attempt(restorecon)?
        .checked("restorecon")
        .map(drop)
}

/// Reads a stored file. `None` if there is none.
pub fn read_versioned<T: Stored>(path: &Path) -> Result<Option<T>> {
    let read = || {
        anyhow::Ok(
            if_present(fs::read(path))?
                .map(|json| T::parse(&json))
                .transpose()?,
        )
    };
    read().with_context(|| format!("reading {}", path.display()))
}

pub fn write_versioned(path: &Path, content: &impl Stored) -> Result<()> {
    write(
        path,
        &serde_json::to_vec_pretty(&content.versioned())?,
        0o600,
    )
}

/// Like [`read_versioned`], but a damaged file counts as absent.
pub fn read_unless_damaged<T: Stored>(path: &Path) -> Result<Option<T>> {
    match read_versioned(path) {
        Err(error) if is_damage(&error) => Ok(None),
        result => result,
    }
}

pub fn is_damage(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Unreadable::Damaged(_)))
}
