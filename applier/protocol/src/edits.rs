//! Marks kbundle's lines in a file of the site's, so that they can be taken out whatever else has changed there.

const ADDED: &str = " # added by kbundle";
const DISABLED: &str = "# disabled by kbundle: ";

pub fn added(lines: &str) -> String {
    lines
        .lines()
        .map(|line| format!("{line}{ADDED}\n"))
        .collect()
}

/// The line as a comment.
pub fn disabled(line: &str) -> String {
    format!("{DISABLED}{line}")
}

/// The file as the site has it.
pub fn undone(text: &str) -> String {
    text.split_inclusive('\n')
        .filter(|line| !line.trim_end().ends_with(ADDED))
        .map(|line| line.strip_prefix(DISABLED).unwrap_or(line))
        .collect()
}
