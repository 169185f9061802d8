//! Small pieces of text that many modules write.

use std::time::SystemTime;

use serde::Serialize;

/// `1 host`, `2 hosts`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A list of hosts, in which four or more that count up are a range, as in an inventory: `cp1, w[01-20]`.
pub fn host_list(names: &[impl AsRef<str>]) -> String {
    let split = |name| {
        let stem = str::trim_end_matches(name, |c: char| c.is_ascii_digit());
        (stem, &name[stem.len()..])
    };
    let parts: Vec<(&str, &str)> = names.iter().map(|name| split(name.as_ref())).collect();
    let counts_up = |(stem, digits): &(&str, &str), (next_stem, next): &(&str, &str)| {
        let successor = digits.parse::<u32>().map(|number| u64::from(number) + 1);
        stem == next_stem
            && successor.is_ok_and(|it| format!("{it:0width$}", width = digits.len()) == *next)
    };
    let write = |run: &[(&str, &str)]| match run {
        [(stem, first), _, _, .., (_, last)] => vec![format!("{stem}[{first}-{last}]")],
        _ => run
            .iter()
            .map(|(stem, digits)| format!("{stem}{digits}"))
            .collect(),
    };
    Vec::from_iter(parts.chunk_by(counts_up).flat_map(write)).join(", ")
}

pub fn megabytes(bytes: u64) -> String {
    format!("{} MB", bytes.div_ceil(1_000_000))
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Compares versions of any shape: as SemVer if both are, and else by the numbers in them.
pub fn is_lower(one: &str, other: &str) -> bool {
    let semantic = |text: &str| text.trim_start_matches('v').parse::<semver::Version>().ok();
    let numbers = |text: &str| {
        Vec::from_iter(
            text.split(|c: char| !c.is_ascii_digit())
                .filter_map(|it| it.parse::<u128>().ok()),
        )
    };
    match semantic(one).zip(semantic(other)) {
        Some((one, other)) => one.cmp_precedence(&other).is_lt(),
        None => numbers(one) < numbers(other),
    }
}

/// JSON is also YAML, and no text can break out of it or be read as a boolean.
pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("maps with text keys always serialise") + "\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_hosts_that_count_up_become_a_range() {
        for (names, listed) in [
            (
                "cp1 cp2 cp3 w8 w9 w10 w11 w13",
                "cp1, cp2, cp3, w[8-11], w13",
            ),
            ("w08 w09 w10 w11 x12 gpu", "w[08-11], x12, gpu"),
            ("w1 w2 w03 w04", "w1, w2, w03, w04"),
            ("10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.4", "10.0.0.[1-4]"),
        ] {
            assert_eq!(super::host_list(&Vec::from_iter(names.split(' '))), listed);
        }
    }
}
