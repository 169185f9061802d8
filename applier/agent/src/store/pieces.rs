//! Blobs that go from one host's store to another's, a piece at a time.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kbundle_bundles::Blob;
use kbundle_protocol::{AgentError, ErrorKind, ReadPiece, WritePiece};

use super::Store;
use crate::host::files;

pub fn read(
    store: &Store,
    ReadPiece {
        blob,
        offset,
        length,
    }: ReadPiece,
) -> Result<String> {
    let path = store.blob(blob.digest);
    let mut bytes = vec![0; length.min(blob.size.saturating_sub(offset)) as usize];
    File::open(&path)
        .and_then(|file| file.read_exact_at(&mut bytes, offset))
        .with_context(|| format!("reading {}", path.display()))?;
    Ok(BASE64_STANDARD.encode(bytes))
}

pub fn write(store: &Store, WritePiece { blob, offset }: WritePiece, bytes: &[u8]) -> Result<()> {
    store.create()?;
    let path = store.partial(blob.digest);
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(offset == 0)
        .open(&path);
    let file = file.with_context(|| format!("opening {}", path.display()))?;
    ensure!(
        file.metadata()?.len() == offset,
        "its bytes came out of order"
    );
    file.write_all_at(bytes, offset)
        .with_context(|| format!("writing to {}", path.display()))?;
    if offset + (bytes.len() as u64) < blob.size {
        return Ok(());
    }
    if Blob::of_reader(&file)? != blob {
        files::remove(&path)?;
        bail!(AgentError::new(
            ErrorKind::Corrupt,
            "it arrived damaged, and was discarded"
        ));
    }
    file.sync_all()?;
    Ok(store.admit(blob.digest, &file)?)
}
