//! Keeps the record of the runs that changed this host.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kbundle_protocol::{RunRecord, paths};

use crate::host::files;

const KEPT: usize = 1000;

fn location() -> PathBuf {
    Path::new(paths::STATE).join("runs.json")
}

pub fn read() -> Result<Vec<RunRecord>> {
    Ok(files::read_unless_damaged(&location())?.unwrap_or_default())
}

pub fn note(run: RunRecord) -> Result<()> {
    let mut runs = read()?;
    if run.ended.is_some() {
        runs.pop_if(|last| (&last.started, &last.who) == (&run.started, &run.who));
    }
    runs.push(run);
    runs.drain(..runs.len().saturating_sub(KEPT));
    files::write_versioned(&location(), &runs)
}
