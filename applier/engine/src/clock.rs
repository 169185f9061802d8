//! The operator's clock and name.

use std::time::{Duration, SystemTime};

/// The time by a clock that is so many seconds ahead of the operator's.
pub fn now_ahead_by(seconds: f64) -> SystemTime {
    let (now, gap) = (
        SystemTime::now(),
        Duration::try_from_secs_f64(seconds.abs()).unwrap_or_default(),
    );
    let shifted = if seconds < 0.0 {
        now.checked_sub(gap)
    } else {
        now.checked_add(gap)
    };
    shifted.unwrap_or(now)
}

pub fn whoami() -> String {
    let user = std::env::var("SUDO_USER")
        .ok()
        .or_else(|| whoami::username().ok())
        .or_else(|| std::env::var("USER").ok())
        .unwrap_or_else(|| format!("uid {}", rustix::process::getuid().as_raw()));
    format!(
        "{user} on {}",
        rustix::system::uname().nodename().to_string_lossy()
    )
}
