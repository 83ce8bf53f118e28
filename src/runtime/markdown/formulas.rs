//! Tells formulas from prices and shell variables.

/// A formula, with its delimiters.
pub struct Formula<'a> {
    pub opening: &'static str,
    pub source: &'a str,
    pub closing: &'static str,
}

/// Returns the formula that `rest` starts with. `before` is its line so far.
///
/// A search ends at the next opening delimiter of its kind, so all the searches in a text take linear time.
pub fn formula_at<'a>(before: &str, rest: &'a str) -> Option<Formula<'a>> {
    let delimiters = [("$$", "$$"), ("$", "$"), ("\\[", "\\]"), ("\\(", "\\)")];
    let (opening, closing) = delimiters.into_iter().find(|(opening, _)| rest.starts_with(opening))?;
    let inside = &rest[opening.len()..];
    let is_block = inside.trim_start_matches(' ').starts_with('\n');
    let mut characters = inside.char_indices();
    let source = loop {
        let (index, character) = characters.next()?;
        let ahead = &inside[index..];
        match character {
            _ if ahead.starts_with(closing) => break &inside[..index],
            _ if ahead.starts_with(opening) => return None,
            '`' => return None,
            '\n' if opening == "$" || !is_block && ahead.starts_with("\n\n") => return None,
            '\\' => drop(characters.next()),
            _ => {}
        }
    };
    let after = &inside[source.len() + closing.len()..];
    let is_in_a_word = before.ends_with(|last: char| last.is_ascii_alphanumeric());
    let is_formula = match opening {
        "$" => !is_in_a_word && is_between_dollars(before, source, after),
        // These are escaped brackets, as in `a\[0\]`.
        "\\[" => !is_in_a_word,
        // This is a price rating, as in `$$ or $$$`.
        "$$" => !after.starts_with('$') || after.starts_with("$$"),
        _ => true,
    };
    (is_formula && !source.trim().is_empty()).then_some(Formula { opening, source, closing })
}

/// Pandoc's rule is that no space is inside either dollar and no digit follows. Models also write `$ x + y $`.
fn is_between_dollars(before: &str, source: &str, after: &str) -> bool {
    match (source.starts_with(' '), source.ends_with(' ')) {
        (false, false) => {
            let runs_on = after.starts_with(|next: char| next.is_ascii_alphanumeric()) && !after.starts_with("th");
            let is_digit = |character: char| character.is_ascii_digit();
            // This is as in `$5-$10`.
            let ends_a_range = before.strip_suffix(['-', '–']).is_some_and(|low| low.ends_with(is_digit))
                && source.starts_with(is_digit);
            // These are as in `$HOME/$(id)` and `${a}${b}`.
            !runs_on && !ends_a_range && !source.ends_with(['/', ':', '(', '"']) && !after.starts_with('{')
        }
        (true, true) => {
            let is_amount = before.trim_end().ends_with(|last: char| last.is_ascii_digit())
                || after.trim_start_matches(' ').starts_with(|next: char| next.is_ascii_digit());
            let has_words = source.split(' ').any(|word| word.len() > 2 && word.chars().all(char::is_alphabetic));
            source.contains(['\\', '^', '=']) || !is_amount && !has_words
        }
        _ => false,
    }
}
