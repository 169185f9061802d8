//! Waiting for a cluster to come round.

use std::time::Duration;

use anyhow::{Result, anyhow};
use kbundle_planner::plan::StepId;
use tokio::time::{Instant, sleep};

use crate::operator::{Event, Operator};

pub const TIME_LIMIT: Duration = Duration::from_secs(180);
/// For ending hundreds of pods, and deleting or moving many gigabytes.
pub const CLEANING_TIME: Duration = Duration::from_secs(30 * 60);

tokio::task_local! {
    /// The step that is being taken.
    static STEP: (Operator, StepId);
}

/// Takes a step, whose waits are then shown as its own.
pub async fn as_step<T>(operator: &Operator, step: StepId, work: impl Future<Output = T>) -> T {
    STEP.scope((operator.clone(), step), work).await
}

/// Tells the operator what holds up the current step. `None` when that is over.
pub fn show(reason: Option<&str>) {
    let tell = |(operator, step): &(Operator, StepId)| {
        operator.show(Event::Waiting {
            step: *step,
            reason,
        })
    };
    // Outside a step there is no line to show it on.
    STEP.try_with(tell).ok();
}

/// Awaits what may take long, and shows the reason meanwhile.
pub async fn because<T>(reason: &str, work: impl Future<Output = T>) -> T {
    show(Some(reason));
    let result = work.await;
    show(None);
    result
}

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
            Ok(value) => {
                show(None);
                return Ok(value);
            }
            Err(amiss) if start.elapsed() > limit => {
                return Err(anyhow!("after {} seconds, {amiss}", limit.as_secs()));
            }
            Err(amiss) => {
                show(Some(&amiss));
                pause().await
            }
        }
    }
}
