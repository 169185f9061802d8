//! Breaks lines between words, which a terminal would not.

use console::Term;

/// The text as it fits the terminal, or as it is if that is none.
pub fn fitted(terminal: &Term, text: &str) -> String {
    match terminal.size_checked() {
        Some((_, columns)) => to_width(text, columns.into()),
        None => text.to_owned(),
    }
}

/// A line of a user's file, as an error shows it. It may hold anything.
pub fn is_excerpt(line: &str) -> bool {
    line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit())
        .starts_with('|')
}

/// Excerpts of files stay whole, with the marks below them.
fn to_width(text: &str, columns: usize) -> String {
    let fit = |line: &str| {
        let depth = line.len() - line.trim_start_matches(' ').len();
        match is_excerpt(line) {
            true => line.to_owned(),
            false => lines(line, columns, depth + 4).join("\n"),
        }
    };
    Vec::from_iter(text.split('\n').map(fit)).join("\n")
}

/// One line as several, of which all but the first are indented.
pub fn lines(line: &str, columns: usize, indent: usize) -> Vec<String> {
    let indent = " ".repeat(indent);
    let options = textwrap::Options::new(columns)
        .subsequent_indent(&indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .break_words(false);
    // A word that is too long for the indentation, such as a digest, may still fit without it.
    let outdented = |line: std::borrow::Cow<str>| {
        let excess = console::measure_text_width(&line).saturating_sub(columns);
        let blanks = line.len() - line.trim_start_matches(' ').len();
        line[excess.min(blanks)..].to_owned()
    };
    textwrap::wrap(line, options)
        .into_iter()
        .map(outdented)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indented_lines_break_between_words_too() {
        let digest = "d".repeat(19);
        let text = format!(
            "it failed:\n    the kube-apiserver has {digest}\n3 | a line of a file, which is long"
        );
        assert_eq!(
            to_width(&text, 22),
            format!(
                "it failed:\n    the kube-apiserver\n        has\n   {digest}\n3 | a line of a file, which is long"
            )
        );
    }
}
