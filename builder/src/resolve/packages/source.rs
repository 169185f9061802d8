//! Where a package's file came from.

use anyhow::{Context, Result};

/// Turns a URL that a tool printed into the lock's source. Each of `places` is a URL that the tool was given, and what it stands for.
pub fn source_of(url: &str, places: &[(String, String)]) -> Result<String> {
    let matches = places.iter().filter_map(|(given, source)| {
        Some((
            given.len(),
            source,
            url.strip_prefix(given)?.strip_prefix('/')?,
        ))
    });
    let (_, source, rest) = matches
        .max_by_key(|(length, ..)| *length)
        .with_context(|| format!("{url} lies in none of the repositories"))?;
    Ok(if source.ends_with('#') {
        format!("{source}{rest}")
    } else {
        format!("{source}/{rest}")
    })
}
