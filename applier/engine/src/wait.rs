//! Waiting for a cluster to come round.

use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep};

pub const TIME_LIMIT: Duration = Duration::from_secs(180);
/// For ending hundreds of pods, and deleting or moving many gigabytes.
pub const CLEANING_TIME: Duration = Duration::from_secs(30 * 60);

/// Repeats `attempt` until it gives a value. Its inner error says what is still amiss.
pub async fn until<T>(attempt: impl AsyncFn() -> Result<Result<T, String>>) -> Result<T> {
    until_within(TIME_LIMIT, attempt).await
}

pub async fn until_within<T>(
    limit: Duration,
    attempt: impl AsyncFn() -> Result<Result<T, String>>,
) -> Result<T> {
    let start = Instant::now();
    let pause = || sleep(Duration::from_millis(200) + start.elapsed().min(TIME_LIMIT) / 30);
    repeat(limit, attempt, pause).await
}

pub async fn repeat<T>(
    limit: Duration,
    attempt: impl AsyncFn() -> Result<Result<T, String>>,
    mut pause: impl AsyncFnMut(),
) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await? {
            Ok(value) => return Ok(value),
            Err(amiss) if start.elapsed() > limit => {
                return Err(anyhow!("after {} seconds, {amiss}", limit.as_secs()));
            }
            Err(_) => pause().await,
        }
    }
}
