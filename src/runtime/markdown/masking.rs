//! Hides from the parser the characters that look like markup and are not.
//!
//! A masked ASCII character is moved to a private-use range, where the parser takes it for a letter. Every string that
//! leaves the parser is unmasked, so a mask can change how the text is structured, but never what it says.

use super::formulas::{Formula, formula_at};
use super::links::is_on_the_web;

/// The mask of the character 0. The range is at the end of the last private-use plane.
const FIRST_MASK: u32 = 0x10_FF00;

fn masked(character: char) -> char {
    char::from_u32(FIRST_MASK + u32::from(character)).filter(|_| character.is_ascii()).unwrap_or(character)
}

fn unmasked(character: char) -> Option<char> {
    char::from_u32(u32::from(character).checked_sub(FIRST_MASK)?).filter(char::is_ascii)
}

pub fn unmask(text: &str) -> String {
    text.chars().map(|character| unmasked(character).unwrap_or(character)).collect()
}

/// Replaces the characters that would be taken for masks.
pub fn without_masks(text: &str) -> String {
    text.replace(|character| unmasked(character).is_some(), "\u{fffd}")
}

/// Masks text that holds no fenced code.
pub fn mask(text: &str) -> String {
    let mut masker = Masker { text, ..Masker::default() };
    masker.start_line();
    while let Some(character) = masker.rest().chars().next() {
        masker.step(character);
    }
    mask_extra_cells(&masker.output)
}

#[derive(Default)]
struct Masker<'a> {
    text: &'a str,
    position: usize,
    output: String,
    line_start: usize,
    /// Where the line's indentation and quote marks end.
    content_start: usize,
    is_table_row: bool,
    is_equation: bool,
    /// Where the last word that was examined ends, and whether it is a Windows path or TeX.
    word: (usize, bool),
    /// Which emphases of the paragraph are open, as `[stars, underscores][single, double]`.
    open: [[bool; 2]; 2],
}

impl<'a> Masker<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.position..]
    }

    fn line_so_far(&self) -> &'a str {
        &self.text[self.line_start..self.position]
    }

    /// Moves on by so many bytes, which are masked if they are literal.
    fn take(&mut self, bytes: usize, is_literal: bool) {
        let characters = self.rest()[..bytes].chars();
        self.output.extend(characters.map(|character| if is_literal { masked(character) } else { character }));
        self.position += bytes;
    }

    fn start_line(&mut self) {
        let line = self.rest().split('\n').next().unwrap_or_default();
        let content = line.trim_start_matches([' ', '\t', '>']);
        self.line_start = self.position;
        self.content_start = self.position + line.len() - content.len();
        (self.is_table_row, self.is_equation) = (content.starts_with('|'), content.contains('='));
        if content.is_empty() || content.starts_with(['-', '#', '|']) || content.starts_with("* ") {
            self.open = Default::default();
        }
        let is_operator = matches!(content.trim_end(), "=" | "==" | "-" | "--" | "+")
            || content.strip_prefix("+ ").is_some_and(|term| term.starts_with(|first: char| first.is_ascii_digit()));
        if is_operator {
            self.take(line.len() - content.len(), false);
            self.take(1, true);
        } else if line.starts_with(">=") || line.starts_with(">>> ") {
            self.take(1, true);
        }
    }

    fn step(&mut self, character: char) {
        let (before, rest) = (self.line_so_far(), self.rest());
        let run = || rest.len() - rest.trim_start_matches(character).len();
        match character {
            '\n' => {
                self.take(1, false);
                self.start_line();
            }
            '`' => self.code_span(run()),
            '$' | '\\' => match formula_at(before, rest) {
                Some(formula) => self.formula(&formula),
                // A display formula that is still being written runs to the end.
                None if self.starts_open_formula() => self.take(2, false),
                None if character == '$' => self.take(run(), true),
                None => self.backslash(),
            },
            '*' | '_' => self.emphasis(character, run()),
            // One tilde means "about", a range, or a home folder.
            '~' => self.take(run(), run() == 1),
            '<' => self.take(1, !is_on_the_web(&rest[1..])),
            // `a[i](x)` is no link, and a definition such as `[1]: address` would not be shown.
            '(' => self.take(1, before.ends_with(']') && !is_on_the_web(&rest[1..])),
            ':' => self.take(1, before.ends_with(']')),
            _ => self.take(character.len_utf8(), false),
        }
    }

    fn starts_open_formula(&self) -> bool {
        let after = self.rest().strip_prefix("$$").or_else(|| self.rest().strip_prefix("\\["));
        self.position == self.content_start && after.is_some_and(|after| after.starts_with('\n'))
    }

    /// Passes over a code span on one line. Its bars do not end a table's cell.
    fn code_span(&mut self, backticks: usize) {
        self.take(backticks, false);
        let (rest, mut end) = (self.rest(), 0);
        loop {
            let Some(next) = rest[end..].find(['`', '\n']).filter(|next| rest[end + next..].starts_with('`')) else {
                return;
            };
            let start = end + next;
            end = rest.len() - rest[start..].trim_start_matches('`').len();
            if end - start == backticks {
                break;
            }
        }
        for character in rest[..end].chars() {
            self.take(character.len_utf8(), character == '|' && !self.output.ends_with('\\'));
        }
    }

    /// Makes a formula one word, so that none of its lines starts a block and none of its bars ends a cell.
    fn formula(&mut self, formula: &Formula) {
        let is_quoted = self.text[self.line_start..self.content_start].contains('>');
        self.take(formula.opening.len(), false);
        for (index, line) in formula.source.split_inclusive('\n').enumerate() {
            let kept = if is_quoted && index > 0 { line.trim_start_matches([' ', '>']) } else { line };
            self.position += line.len() - kept.len();
            self.take(kept.len(), true);
        }
        self.take(formula.closing.len(), false);
    }

    /// A backslash escapes only what a writer would have had to escape, and nothing in a path or in TeX.
    fn backslash(&mut self) {
        let (before, after) = (self.line_so_far(), &self.rest()[1..]);
        let is_escape = match after.chars().next() {
            Some('|') => self.is_table_row,
            Some('*' | '_' | '$' | '#' | '`' | '~' | '<' | '>') => !self.is_in_path(),
            Some('.') => before.ends_with(|last: char| last.is_ascii_digit()) && after.starts_with(". "),
            _ => false,
        };
        if is_escape { self.take(2, false) } else { self.take(1, true) }
    }

    fn is_in_path(&mut self) -> bool {
        if self.position >= self.word.0 {
            let start = self.text[..self.position].trim_end_matches(|it: char| !it.is_whitespace()).len();
            let word = self.text[start..].split(char::is_whitespace).next().unwrap_or_default();
            let has_name = word.split('\\').skip(1).any(|part| part.starts_with(char::is_alphanumeric));
            let has_root = ["\\\\", ":\\", ".\\", "%\\", "~\\"].iter().any(|root| word.contains(root));
            self.word = (start + word.len(), has_name || has_root);
        }
        self.word.1
    }

    /// Masks a run of stars or underscores, unless it stands where emphasis opens or closes.
    fn emphasis(&mut self, mark: char, length: usize) {
        let after = &self.rest()[length..];
        let (previous, next) = (self.line_so_far().chars().next_back(), after.chars().next());
        let (previous, next) = (previous.unwrap_or(' '), next.unwrap_or(' '));
        // Chinese and Japanese have no spaces around emphasis, so there only an equation's star is an operator.
        let is_term = |it: char| it.is_alphanumeric() && (!is_unspaced(it) || self.is_equation && length == 1);
        let is_infix = (is_term(previous) || ")]}".contains(previous)) && (is_term(next) || "([{".contains(next));
        let is_literal = match (mark, length) {
            ('*', 1) => is_infix || next == '.' && previous.is_whitespace() || previous == '^',
            // The closing stars of `**S**mart` are between letters too.
            ('*', _) => is_infix && !next.is_alphabetic(),
            // These are names such as `__init__` and `_config_.yml`.
            _ => {
                let is_stem = next == '.' && after[1..].starts_with(char::is_alphanumeric);
                let name = || after.split(|it: char| !it.is_ascii_alphanumeric() && it != '_').next();
                let is_dunder = length == 2 && !is_term(previous) && name().is_some_and(|it| it.ends_with("__"));
                is_infix || is_stem || is_dunder
            }
        };
        let may_open = match length {
            _ if previous.is_whitespace() || "([\"'>|*_~".contains(previous) => true,
            _ if is_term(previous) => is_unspaced(next),
            1 => !previous.is_ascii(),
            _ => mark == '*' && !")]}\\".contains(previous) && next != '/',
        };

        let kinds = [length != 2, length >= 2];
        let open = &mut self.open[usize::from(mark == '_')];
        let closes = !previous.is_whitespace() && (0..2).any(|kind| kinds[kind] && open[kind]);
        let is_markup = !is_literal && (closes || may_open);
        if is_markup && (closes || !next.is_whitespace()) {
            (0..2).filter(|kind| kinds[*kind]).for_each(|kind| open[kind] = !closes);
        }
        self.take(length, !is_markup);
    }
}

/// Whether the character is of a script that is written without spaces, or is Korean, whose particles follow with none.
fn is_unspaced(character: char) -> bool {
    matches!(character, '\u{e00}'..='\u{eff}' | '\u{2e80}'..='\u{d7af}' | '\u{f900}'..='\u{ffef}' | '\u{20000}'..='\u{3ffff}')
}

/// A table drops the cells that a row has beyond its heading's. This keeps them as text in the last one.
fn mask_extra_cells(text: &str) -> String {
    let (mut output, mut columns) = (String::new(), None);
    for line in text.split_inclusive('\n') {
        let row = line.trim_start_matches([' ', '\t', '>']).trim_end();
        let cells = row.strip_prefix('|').unwrap_or(row);
        let start = line.trim_end().len() - cells.len().min(line.trim_end().len());
        let cells = cells.strip_suffix('|').unwrap_or(cells);
        let bars = cells.match_indices('|').map(|(index, _)| index).filter(|index| !cells[..*index].ends_with('\\'));
        if row.is_empty() {
            columns = None;
        } else if row.contains('|') && row.contains('-') && row.chars().all(|character| "|-: ".contains(character)) {
            columns = columns.or(Some(bars.clone().count() + 1));
        }
        match columns.and_then(|columns| bars.clone().nth(columns - 1)) {
            Some(first_extra) => {
                let extra = cells[first_extra..].replace('|', &masked('|').to_string());
                output.extend([&line[..start + first_extra], &extra, &line[start + cells.len()..]]);
            }
            None => output += line,
        }
    }
    output
}
