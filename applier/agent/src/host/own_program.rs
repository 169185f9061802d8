//! The agent's own file, which outlives its name.

use std::{fs::File, io, sync::OnceLock};

use anyhow::{Context, Result};
use kbundle_bundles::{Blob, Digest};

use super::files;

/// Under qemu-user, `/proc/self/exe` leads nowhere once the name is gone.
static HELD: OnceLock<File> = OnceLock::new();

/// The first call must come before the file is deleted.
pub fn open() -> io::Result<File> {
    let held = match HELD.get() {
        Some(held) => held,
        None => {
            let file = File::open("/proc/self/exe")?;
            HELD.get_or_init(|| file)
        }
    };
    File::open(files::path_of(held))
}

pub fn digest() -> Result<Digest> {
    let blob = open().and_then(Blob::of_reader);
    Ok(blob.context("reading the agent's own file")?.digest)
}
