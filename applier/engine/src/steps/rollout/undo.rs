//! Takes a failed change back.

use anyhow::{Error, Result};

use crate::{runner::reword, transport::Disconnected};

/// Runs `undo` after a failure, and says what became of the node. A host that is lost is left to the next run.
pub async fn roll_back_after(
    error: Error,
    outcome: &str,
    undo: impl Future<Output = Result<()>>,
) -> Error {
    if error.is::<Disconnected>() {
        return error;
    }
    let outcome = match undo.await {
        Ok(()) => outcome.to_owned(),
        Err(second) => format!("going back failed too: {second:#}"),
    };
    reword(error, |text| format!("{text}\n{outcome}"))
}
