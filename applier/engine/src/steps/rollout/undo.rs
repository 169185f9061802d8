//! Takes a failed change back.

use anyhow::{Error, Result};

use crate::{
    probe::{Failure, Hop},
    transport::Disconnected,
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
