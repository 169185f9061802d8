//! Deleting that never reaches through a mount, which may be a pod's volume with someone's data.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::{
    mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount},
    thread::UnshareFlags,
};

use crate::host::files;

/// The kernel writes a space, tab, newline or backslash as three octal digits. `procfs-core` leaves those, and refuses other
/// names than UTF-8.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let digits = rest.get(..3).filter(|_| *first == b'\\');
        let code =
            digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(code.unwrap_or(*first));
        field = &rest[if code.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes).into()
}

/// The mount points in the text of `/etc/fstab`.
pub fn listed_in(fstab: &[u8]) -> impl Iterator<Item = PathBuf> {
    let rows = fstab
        .split(|&byte| byte == b'\n')
        .filter(|row| !row.trim_ascii().starts_with(b"#"));
    let point = |row: &[u8]| {
        row.split(u8::is_ascii_whitespace)
            .filter(|it| !it.is_empty())
            .nth(1)
            .map(unescape)
    };
    rows.filter_map(point)
}

pub fn active_swap() -> Vec<PathBuf> {
    let table = fs::read(Path::new("/proc/swaps")).unwrap_or_default();
    let rows = table.split(|&byte| byte == b'\n').skip(1);
    let names = rows.filter_map(|row| row.split(u8::is_ascii_whitespace).next());
    names
        .filter(|name| !name.is_empty())
        .map(unescape)
        .collect()
}

fn mounts(is_wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let table = fs::read("/proc/thread-self/mountinfo").context("listing the mounts")?;
    let points = table
        .split(|&byte| byte == b'\n')
        .filter_map(|row| row.split(|&byte| byte == b' ').nth(4));
    Ok(points
        .map(unescape)
        .filter(|point| is_wanted(point))
        .collect())
}

pub fn is_mount(path: &Path) -> Result<bool> {
    Ok(!mounts(|point| point == path)?.is_empty())
}

/// Lazily, so that a file server that is gone holds nothing up.
fn detach(is_unwanted: impl Fn(&Path) -> bool) -> Result<()> {
    let mut found = mounts(&is_unwanted)?;
    // Mounts can lie on top of each other, so it may take several rounds.
    while let Some(first) = found.first() {
        let mut failure = None;
        let is_below = |inner: &Path, outer: &Path| inner != outer && inner.starts_with(outer);
        for point in found
            .iter()
            .filter(|point| !found.iter().any(|outer| is_below(point, outer)))
        {
            let isolated = match found.iter().any(|inner| is_below(inner, point)) {
                // Or the host's own mounts would go with a pod's copies of them.
                true => mount_change(
                    point,
                    MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
                ),
                false => Ok(()),
            };
            let detached = isolated
                .and_then(|()| unmount(point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW));
            failure = failure.or(detached
                .err()
                .map(|error| format!("{}: {error}", point.display())));
        }
        let left = mounts(&is_unwanted)?;
        ensure!(
            left.len() < found.len(),
            "cannot unmount {}",
            failure.unwrap_or_else(|| first.display().to_string())
        );
        found = left;
    }
    Ok(())
}

/// Detaches what is mounted in the entries of a directory that `is_unwanted` picks, and returns those.
pub fn detach_in(directory: &Path, is_unwanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let Some(real) = files::if_present(directory.canonicalize())? else {
        return Ok(Vec::new());
    };
    let entries = files::entries(directory)
        .into_iter()
        .filter(|entry| !entry.ends_with("lost+found") && is_unwanted(entry));
    let entries: Vec<_> = entries
        .filter_map(|entry| Some(real.join(entry.file_name()?)))
        .collect();
    detach(|point| entries.iter().any(|entry| point.starts_with(entry)))?;
    Ok(entries)
}

/// Removes the entries of a directory that `is_unwanted` picks, after detaching what is mounted in them.
pub fn clear(directory: &Path, is_unwanted: impl Fn(&Path) -> bool) -> Result<()> {
    detach_in(directory, is_unwanted)?
        .iter()
        .try_for_each(|entry| files::remove(entry))
}

/// Runs `work` in a mount namespace of its own, in which these directories are empty.
pub fn hiding<T: Send>(
    directories: &[&Path],
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let inside = || {
        #[allow(
            deprecated,
            reason = "only unsharing the table of open files is unsound"
        )]
        rustix::thread::unshare(UnshareFlags::NEWNS).context("making a mount namespace")?;
        mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        for directory in directories {
            if let Some(real) = files::if_present(directory.canonicalize())? {
                detach(|point| point != real && point.starts_with(&real))?;
                mount("tmpfs", &real, "tmpfs", MountFlags::empty(), None)
                    .with_context(|| format!("hiding {}", real.display()))?;
            }
        }
        work()
    };
    thread::scope(|scope| scope.spawn(inside).join()).map_err(|_| anyhow!("its thread died"))?
}

/// Removes a directory. A directory that holds something, is a link, or has a disk of its own, stays.
pub fn remove_if_empty(directory: &Path) -> Result<()> {
    use io::ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound, ResourceBusy};
    match fs::remove_dir(directory) {
        Err(error)
            if ![DirectoryNotEmpty, NotADirectory, NotFound, ResourceBusy]
                .contains(&error.kind()) =>
        {
            Err(error).with_context(|| format!("removing {}", directory.display()))
        }
        _ => Ok(()),
    }
}

pub fn remove_tree(directory: &Path) -> Result<()> {
    clear(directory, |_| true)?;
    remove_if_empty(directory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_with_odd_characters_is_found_by_its_real_name() {
        assert_eq!(
            unescape(br"/var/my\040store/a\134b\1"),
            Path::new(r"/var/my store/a\b\1")
        );
    }

    #[test]
    fn fstab_may_have_any_encoding_and_spaces_in_names() {
        let fstab = b" # caf\xe9 /old\n\nnas:/a \t/my\\040backups nfs ro\r\n";
        assert_eq!(Vec::from_iter(listed_in(fstab)), [Path::new("/my backups")]);
    }
}
