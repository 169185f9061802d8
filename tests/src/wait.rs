//! Waiting for something to come true.

use std::{
    fmt::Display,
    thread::sleep,
    time::{Duration, Instant},
};

/// Polls `condition`, and fails the test if it is still false after `seconds`.
#[track_caller]
pub fn wait_until(what: &str, seconds: u64, mut condition: impl FnMut() -> bool) {
    retry(what, seconds, || {
        condition().then_some(()).ok_or("it never came true")
    });
}

/// Repeats `attempt` until it succeeds, and fails the test with its last error after `seconds`.
#[track_caller]
pub fn retry<T, E: Display>(
    what: &str,
    seconds: u64,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if started.elapsed().as_secs() >= seconds => {
                panic!("waited {seconds} s until {what}: {error}")
            }
            // Quick at first, then leaving the cores to whatever is awaited.
            Err(_) => sleep(
                (started.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_secs(1)),
            ),
        }
    }
}
