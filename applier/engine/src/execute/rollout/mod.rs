//! Performs the steps that change a working node.
//!
//! Each takes a checkpoint on the host first. That marks the change as unfinished, for a later run to resume,
//! and keeps copies of the files that it replaces, for the node to go back to.

pub mod addons;
pub mod collect;
pub mod control_plane;
pub mod kube_proxy;
pub mod restart;
pub mod service;
pub mod settings;
pub mod switch;
pub mod take_over;

use anyhow::{Error, Result};

use crate::{
    access::Disconnected,
    probe::{Failure, Hop},
};

/// Runs `undo` after a failure, and says what became of the node. A host that is lost is left to the next run.
pub async fn undone(error: Error, outcome: &str, undo: impl Future<Output = Result<()>>) -> Error {
    if error.is::<Disconnected>() {
        return error;
    }
    let text = match undo.await {
        Ok(()) => format!("{error:#}\n{outcome}"),
        Err(second) => format!("{error:#}\ngoing back failed too: {second:#}"),
    };
    let hop = error.downcast_ref::<Failure>().map(|failure| failure.hop);
    Undone { hop, text }.into()
}

/// A change that failed and was taken back, with the hop of the probe that showed it.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Undone {
    pub hop: Option<Hop>,
    text: String,
}
