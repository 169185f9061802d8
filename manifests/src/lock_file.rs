//! The lock as a TOML file beside its manifest.

use std::path::{Path, PathBuf};

use kbundle_bundles::Lock;
use serde::Deserialize;
use toml::Spanned;

use crate::{Error, Source};

/// `kbundle.lock` for `kbundle.toml`, so that several manifests can share a directory.
pub fn lock_path(manifest: &Path) -> PathBuf {
    manifest.with_extension("lock")
}

pub fn parse_lock(source: &Source) -> Result<Lock, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        format: Spanned<u32>,
    }
    let Versioned { format } = source.parse()?;
    if *format.get_ref() != Lock::FORMAT {
        let message = "this kbundle does not know that lock format; use a newer kbundle";
        return Err(source.error(format.span(), message));
    }
    let lock: Lock = source.parse()?;
    lock.check().map_err(|error| source.error(0..0, error))?;
    Ok(lock)
}

pub fn lock_text(lock: &Lock) -> Result<String, toml::ser::Error> {
    let header =
        "# Written by `kbundle lock`. Commit it; move its pins with `kbundle lock --update`.";
    Ok(format!("{header}\n{}", toml::to_string_pretty(lock)?))
}
