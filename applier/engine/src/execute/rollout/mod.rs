//! Performs the steps that change a working node.
//!
//! Each takes a checkpoint on the host first. That marks the change as unfinished, for a later run to resume,
//! and keeps copies of the files that it replaces, for the node to go back to.

pub mod addons;
pub mod collect;
pub mod control_plane;
pub mod service;
pub mod settings;
pub mod switch;
pub mod take_over;

use anyhow::{Error, Result, anyhow};

use crate::access::Disconnected;

/// Runs `undo` after a failure, and says what became of the node. A host that is lost is left to the next run.
async fn undone(error: Error, outcome: &str, undo: impl Future<Output = Result<()>>) -> Error {
    if error.is::<Disconnected>() {
        return error;
    }
    match undo.await {
        Ok(()) => anyhow!("{error:#}\n{outcome}"),
        Err(second) => anyhow!("{error:#}\ngoing back failed too: {second:#}"),
    }
}
