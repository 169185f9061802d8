//! Text from files, servers and hosts, made safe to show.

/// Escapes whatever could move a terminal's cursor, restyle it or reorder a line.
/// Newlines and tabs stay.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) && !matches!(character, '\n' | '\t') {
            safe.extend(character.escape_default());
        } else {
            safe.push(character);
        }
    }
    safe
}

pub(crate) fn is_unprintable(character: char) -> bool {
    let reorders = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || reorders
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_and_overrides_are_spelt_out() {
        assert_eq!(
            super::printable("é\x1b[2J\r\u{202e}\u{9b}\n"),
            "é\\u{1b}[2J\\r\\u{202e}\\u{9b}\n"
        );
    }
}
