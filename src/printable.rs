//! Makes text from files and servers safe to quote in a message.

const LONGEST_QUOTE: usize = 300;

/// Returns `text` with control characters escaped, cut short if it would fill a screen.
pub fn printable(text: impl std::fmt::Display) -> String {
    let mut shown = String::new();
    for (count, character) in text.to_string().chars().enumerate() {
        match character {
            _ if count == LONGEST_QUOTE => return shown + "…",
            '\\' | '\'' | '"' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_control_characters_and_cuts_long_text() {
        assert_eq!(printable("C:\\\"é\"\u{1b}[2J\n\u{202e}"), r#"C:\"é"\u{1b}[2J\n\u{202e}"#);
        assert_eq!(printable("x".repeat(1000)).chars().count(), LONGEST_QUOTE + 1);
    }
}
