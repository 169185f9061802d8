//! The host's lock, which a run and the maintenance service take before they change anything.

use std::{
    fs::{self, File, TryLockError},
    io::Write,
    os::unix::fs::OpenOptionsExt,
};

use anyhow::{Context, Result};
use kbundle_protocol::paths::LOCK;

/// The lock, which ends with the file, or who has it.
pub fn take(holder: &str) -> Result<Result<File, String>> {
    let file = File::options()
        .create(true)
        .write(true)
        .truncate(false)
        .mode(0o600)
        .open(LOCK);
    let mut file = file.with_context(|| format!("opening {LOCK}"))?;
    match file.try_lock() {
        Ok(()) => {
            file.set_len(0)?;
            file.write_all(holder.as_bytes())?;
            Ok(Ok(file))
        }
        Err(TryLockError::WouldBlock) => Ok(Err(fs::read_to_string(LOCK)?)),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("locking {LOCK}")),
    }
}
