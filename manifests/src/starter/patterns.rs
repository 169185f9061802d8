//! Ansible's ranges in the names of hosts.

use crate::limits::{PATTERN, RANGE};

/// Every name that `node[01:20]`, `db-[a:c]` or `node[1:9:2]` stands for.
pub fn expand(pattern: &str) -> Result<Vec<String>, String> {
    if pattern.len() > PATTERN {
        return Err(format!(
            "a host's name is longer than the limit of {PATTERN} bytes"
        ));
    }
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((before, tail)) = rest.split_once('[')
        && let Some((range, after)) = tail.split_once(']')
    {
        let values = values(range).unwrap_or_default();
        if !(1..=RANGE).contains(&(names.len() * values.len())) {
            return Err(format!(
                "{pattern} is not a rising range of at most {RANGE} hosts"
            ));
        }
        let longer = |name| values.iter().map(move |it| format!("{name}{before}{it}"));
        (names, rest) = (names.iter().flat_map(longer).collect(), after);
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

fn values(range: &str) -> Option<Vec<String>> {
    let (first, rest) = range.split_once(':')?;
    let (last, step) = rest.split_once(':').unwrap_or((rest, "1"));
    let step = step.parse().ok().filter(|&step| step > 0)?;
    if let (Ok(from), Ok(to)) = (first.parse::<u32>(), last.parse()) {
        let numbers = (from..=to).step_by(step).take(RANGE + 1);
        return Some(
            numbers
                .map(|number| format!("{number:0width$}", width = first.len().min(10)))
                .collect(),
        );
    }
    let letters = first.parse::<char>().ok()?..=last.parse().ok()?;
    Some(
        letters
            .step_by(step)
            .take(RANGE + 1)
            .map(String::from)
            .collect(),
    )
}
