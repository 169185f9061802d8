//! Small pieces of text that many modules write.

use std::time::SystemTime;

use serde::Serialize;

/// `1 host`, `2 hosts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes.div_ceil(1_000_000))
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub fn whoami() -> String {
    let user = ["SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    let user = user.unwrap_or_else(|| format!("user {}", rustix::process::getuid().as_raw()));
    format!(
        "{user} on {}",
        rustix::system::uname().nodename().to_string_lossy()
    )
}

/// JSON is also YAML, and no text can break out of it or be read as a boolean.
pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("maps with text keys always serialise") + "\n"
}
