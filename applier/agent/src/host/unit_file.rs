//! Reads back the units that kbundle has written.

/// The words of a unit's `ExecStart`, as kbundle quotes them.
pub fn command(unit: &str) -> Vec<String> {
    let line = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStart="));
    let words = line.and_then(shlex::split).unwrap_or_default();
    words
        .iter()
        .map(|word| word.replace("%%", "%").replace("$$", "$"))
        .collect()
}
