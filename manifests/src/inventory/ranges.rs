//! Ranges in names and addresses: `w[01-20]`, `10.0.0.[21-40]`.

pub(crate) const MAX_HOSTS: u32 = 5000;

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
    if last < first || last - first >= MAX_HOSTS {
        return Err(format!(
            "a range must rise, and hold at most {MAX_HOSTS} hosts"
        ));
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
