//! Ranges in names and addresses: `w[01-20]`, `10.0.0.[21-40]`.

use crate::limits::{PATTERN, RANGE};

/// Every value that the text stands for. A leading zero fixes the width.
pub fn expand(text: &str) -> Result<Vec<String>, String> {
    let range = text.rsplit_once('[').and_then(|(before, rest)| {
        let (inside, after) = rest.split_once(']')?;
        let (first, last) = inside.split_once('-')?;
        Some((
            before,
            first,
            first.parse::<u32>().ok()?,
            last.parse::<u32>().ok()?,
            after,
        ))
    });
    let Some((before, digits, first, last, after)) = range else {
        return Ok(vec![text.to_owned()]);
    };
    if last < first || (last - first) as usize >= RANGE {
        return Err(format!("a range must rise, and hold at most {RANGE} hosts"));
    } else if text.len() > PATTERN {
        return Err(format!("this is longer than the limit of {PATTERN} bytes"));
    }
    let width = if digits.starts_with('0') {
        digits.len().min(10)
    } else {
        0
    };
    Ok((first..=last)
        .map(|number| format!("{before}{number:0width$}{after}"))
        .collect())
}
