//! Keeps a mistaken `-o` from costing the user a file.

use std::{fs::File, path::Path};

use anyhow::{Context, anyhow};

use crate::failure::{Failure, Result};

/// Refuses a path at which there is anything but an empty file, or one that `is_spare`.
pub fn check_replaceable(path: &Path, is_spare: impl FnOnce(File) -> bool) -> Result {
    let Ok(found) = path.metadata() else {
        return Ok(());
    };
    let name = path.display();
    if !found.is_file() {
        let error = anyhow!("{name} is not a regular file; name a file");
        return Err(Failure::misuse(error));
    }
    if found.len() == 0 || is_spare(File::open(path).with_context(|| format!("reading {name}"))?) {
        return Ok(());
    }
    let error = anyhow!("{name} exists, and would be lost; move it away, or name another file");
    Err(Failure::refused(error))
}
