//! Ctrl-C, and a pipeline's SIGTERM.

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::Stop;

/// Remembers a signal that comes while nobody waits for it.
pub struct Interrupts([Signal; 2]);

impl Interrupts {
    pub fn listen() -> Result<Self, Stop> {
        let listen = |kind| signal(kind).context("listening for signals");
        Ok(Self([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
        ]))
    }

    /// `None` if a signal came first. The work is dropped then.
    pub async fn race<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            biased;
            _ = interrupt.recv() => None,
            _ = terminate.recv() => None,
            result = work => Some(result),
        }
    }

    /// For the stretches of a run in which nothing has changed yet.
    pub async fn guard<T>(
        &mut self,
        work: impl Future<Output = Result<T, Stop>>,
    ) -> Result<T, Stop> {
        self.race(work)
            .await
            .context("interrupted, and nothing was changed")?
    }
}
