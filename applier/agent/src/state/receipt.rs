//! Keeps the receipt.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result};
use kbundle_bundles::Digest;
use kbundle_protocol::{Membership, Origin, Receipt, edits, paths};

use super::rebuild;
use crate::host::files;

static WRITER: Mutex<()> = Mutex::new(());

fn location() -> PathBuf {
    Path::new(paths::STATE).join("receipt.json")
}

/// The host's receipt.
/// One that is damaged or deleted is rebuilt from what the host shows, and stored with the next change.
pub fn read() -> Result<Receipt> {
    files::read_unless_damaged(&location())?.map_or_else(rebuild::receipt, Ok)
}

pub fn update(change: impl FnOnce(&mut Receipt) -> Result<()>) -> Result<()> {
    let _alone = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
    let stored = files::read_unless_damaged(&location())?;
    let mut receipt = stored.clone().map_or_else(rebuild::receipt, Ok)?;
    change(&mut receipt)?;
    if receipt == stored.unwrap_or_default() {
        Ok(())
    } else {
        files::write_versioned(&location(), &receipt)
    }
}

/// Notes that kbundle is about to write these paths, and keeps a copy of what stands there.
pub fn claim<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    update(|receipt| {
        for path in paths {
            if receipt.paths.contains_key(path) {
                continue;
            }
            if files::occupied(path) {
                let copy = set_aside(path, receipt.rebuilt)?;
                receipt
                    .paths
                    .insert(path.to_owned(), Origin::Replaced(copy));
            }
            for created in path.ancestors().take_while(|path| !files::occupied(path)) {
                receipt.paths.insert(created.to_owned(), Origin::Created);
            }
        }
        Ok(())
    })
}

/// With a `rebuilt` receipt, the file may be kbundle's own, and the copy that exists the original.
fn set_aside(path: &Path, rebuilt: bool) -> Result<PathBuf> {
    let copy = rebuild::copy_of(path);
    if rebuilt && files::occupied(&copy) {
        return Ok(copy);
    }
    copy_as_is(path, &copy).with_context(|| format!("keeping a copy of {}", path.display()))?;
    Ok(copy)
}

pub fn copy_as_is(from: &Path, to: &Path) -> Result<()> {
    match fs::read_link(from) {
        Ok(target) => files::link(to, &target),
        Err(_) => {
            let found = from.metadata()?;
            let owner = Some((found.uid(), found.gid()));
            files::write_as(to, fs::File::open(from)?, found.mode() & 0o7777, owner)
        }
    }
}

/// Puts back what stood at a path before kbundle wrote it. Other paths are left alone.
pub fn release(path: &Path) -> Result<()> {
    update(|receipt| match receipt.paths.remove(path) {
        Some(Origin::Replaced(copy)) => {
            copy_as_is(&copy, path).and_then(|()| files::relabel([path]))
        }
        Some(Origin::Created) => {
            files::remove(path)?;
            // The receipt may lie on another file system.
            files::if_present(files::sync(path.parent().unwrap_or(path)))?;
            Ok(())
        }
        None => Ok(()),
    })
}

pub fn displace(path: &Path) -> Result<()> {
    if files::occupied(path) {
        claim([path])?;
    }
    files::remove(path)
}

/// Writes a file that stays the site's, with its mode and through any link.
pub fn edit(path: &Path, text: &str) -> Result<()> {
    update(|receipt| {
        receipt.edited.insert(path.to_owned());
        let missing = path
            .ancestors()
            .skip(1)
            .take_while(|it| !files::occupied(it));
        receipt
            .paths
            .extend(missing.map(|it| (it.to_owned(), Origin::Created)));
        Ok(())
    })?;
    files::rewrite(path, text.as_bytes())
}

/// Takes kbundle's lines out of such a file. One that had no others goes.
pub fn undo_edit(path: &Path) -> Result<()> {
    let text = files::read_if_present(path)?.unwrap_or_default();
    match edits::undone(&text) {
        rest if rest == text => Ok(()),
        rest if rest.is_empty() && !path.is_symlink() => files::remove(path),
        rest => files::rewrite(path, rest.as_bytes()),
    }
}

pub fn record(membership: Membership) -> Result<()> {
    update(|receipt| {
        receipt.record(membership);
        Ok(())
    })
}

pub fn note_proven(proven: bool, cluster_id: Option<Digest>) -> Result<()> {
    update(|receipt| {
        receipt.proven = proven;
        if let Some(membership) = &mut receipt.membership {
            membership.cluster_id = cluster_id.or(membership.cluster_id);
        }
        Ok(())
    })
}

pub fn note_settings(settings: BTreeMap<String, Digest>) -> Result<()> {
    update(|receipt| {
        receipt.settings = settings;
        Ok(())
    })
}
