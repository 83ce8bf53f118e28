//! Finds the web addresses in plain text.
//!
//! GitHub's rule runs an address on to the next space, which swallows the rest of a Chinese or Hindi sentence.

use std::ops::Range;

pub fn is_on_the_web(address: &str) -> bool {
    address.starts_with("https://") || address.starts_with("http://")
}

/// Returns the byte range of the first address in `text`.
pub fn find_address(text: &str) -> Option<Range<usize>> {
    let starts = text.match_indices("http").map(|(start, _)| start).filter(|start| is_on_the_web(&text[*start..]));
    let mut addresses = starts.map(|start| start..start + address_length(&text[start..]));
    addresses.find(|address| text[address.clone()].split_once("//").is_some_and(|(_, host)| !host.is_empty()))
}

fn address_length(text: &str) -> usize {
    let (mut previous, mut open_brackets) = (' ', 0);
    let mut belongs = |character: char| match character {
        '(' | '[' => {
            open_brackets += 1;
            true
        }
        ')' | ']' => {
            open_brackets -= 1;
            open_brackets >= 0
        }
        '<' | '>' | '"' | '`' => false,
        _ if character.is_ascii() => character.is_ascii_graphic(),
        _ => character.is_alphanumeric(),
    };
    let end = text.find(|character: char| {
        // A path may have a part in Chinese, but Chinese that follows a Latin letter is the sentence going on.
        let changes_script = previous.is_ascii_alphanumeric() && character >= '\u{2e80}';
        previous = character;
        changes_script || !belongs(character)
    });
    text[..end.unwrap_or(text.len())].trim_end_matches(['.', ',', ';', ':', '!', '?', '\'', '*']).len()
}
