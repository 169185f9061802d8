//! What dpkg says about versions.

use anyhow::Result;

use crate::host::command;

/// Prints `installed NAME VERSION` for each of the names after it that is.
pub const QUERY: [&str; 4] = [
    "dpkg-query",
    "--show",
    "--showformat",
    "${db:Status-Status} ${Package} ${Version}\n",
];

pub fn is_below(version: &str, other: &str) -> Result<bool> {
    let mut compare = command::new("dpkg");
    compare.args(["--compare-versions", "--", version, "lt", other]);
    let answer = command::attempt(compare)?;
    // Failing is also how it says no.
    if answer.text.contains("dpkg: error") {
        return answer.checked("dpkg --compare-versions").map(|_| false);
    }
    Ok(answer.success)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_in_dpkgs_order() {
        for (lower, higher) in [("1.9", "1.10"), ("1.0~rc1", "1.0"), ("2.0", "1:1.0")] {
            assert!(is_below(lower, higher).unwrap());
            assert!(!is_below(higher, lower).unwrap());
        }
        assert!(!is_below("1.0", "0:1.0").unwrap());
        assert!(is_below("1.0", "not a version").is_err());
    }
}
