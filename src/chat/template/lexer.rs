//! Splits a template's source into text and tags, without recursion.
//!
//! minijinja's own lexer is not public. This one finds the same boundaries, and knows only as much of the grammar as
//! [`super::rewrite`] needs. It reports no errors: a template that is malformed is left for minijinja to refuse.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

static TAG_START: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\{[{%#][-+]?").expect("the pattern is valid"));
static RAW_END: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\{%[-+]?\s*endraw\s*[-+]?%\}").expect("the pattern is valid"));

/// A stretch of the source. Comments are left out.
pub enum Piece<'a> {
    /// The bytes of text that is printed as it is.
    Text(Range<usize>),
    Tag(Tag<'a>),
}

/// A `{{ … }}` or a `{% … %}`.
pub struct Tag<'a> {
    pub is_statement: bool,
    pub tokens: Vec<Token<'a>>,
    /// The colon with which Jinja2 lets a statement end, as in Python. It is not among the tokens.
    pub final_colon: Option<Token<'a>>,
}

impl<'a> Tag<'a> {
    /// The word that a statement starts with, such as `for`. It is empty for an expression.
    pub fn keyword(&self) -> &'a str {
        self.tokens.first().filter(|_| self.is_statement).map_or("", |token| token.text)
    }
}

/// A name, a number, a string with its quotes, or an operator.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    /// The byte of the source at which it starts.
    pub start: usize,
    /// The number of brackets around it. A bracket does not count itself.
    pub depth: isize,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn is_name(&self) -> bool {
        self.text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
    }

    pub fn is_string(&self) -> bool {
        self.text.starts_with(['"', '\''])
    }

    pub fn opens_bracket(&self) -> bool {
        matches!(self.text, "(" | "[" | "{")
    }

    pub fn closes_bracket(&self) -> bool {
        matches!(self.text, ")" | "]" | "}")
    }
}

pub fn lex(source: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut position = 0;
    while let Some(opening) = TAG_START.find_at(source, position) {
        pieces.push(Piece::Text(position..opening.start()));
        if opening.as_str().starts_with("{#") {
            position = source[opening.end()..].find("#}").map_or(source.len(), |end| opening.end() + end + 2);
            continue;
        }
        let (tag, end) = lex_tag(source, opening.end(), opening.as_str().starts_with("{%"));
        position = end;
        if tag.keyword() == "raw" && tag.tokens.len() == 1 {
            let closing = RAW_END.find_at(source, end).map_or(source.len()..source.len(), |found| found.range());
            pieces.push(Piece::Text(end..closing.start));
            position = closing.end;
        } else {
            pieces.push(Piece::Tag(tag));
        }
    }
    pieces.push(Piece::Text(position..source.len()));
    pieces
}

/// Reads the tag whose contents begin at `start`, and returns it with the byte that follows it.
fn lex_tag(source: &str, mut start: usize, is_statement: bool) -> (Tag<'_>, usize) {
    let closing = if is_statement { "%}" } else { "}}" };
    let mut tag = Tag { is_statement, tokens: Vec::new(), final_colon: None };
    let mut depth = 0;
    loop {
        let rest = source[start..].trim_ascii_start();
        start = source.len() - rest.len();
        if rest.is_empty() {
            return (tag, start);
        }
        let after_closing = rest.strip_prefix(['-', '+']).unwrap_or(rest).strip_prefix(closing);
        if let Some(after) = after_closing.filter(|_| depth == 0) {
            tag.final_colon = tag.tokens.pop_if(|last| is_statement && last.text == ":");
            return (tag, source.len() - after.len());
        }
        let mut token = Token { text: &rest[..token_bytes(rest)], start, depth };
        if token.opens_bracket() {
            depth += 1;
        } else if token.closes_bracket() {
            depth -= 1;
            token.depth = depth;
        }
        tag.tokens.push(token);
        start = token.end();
    }
}

/// The length of the token that `code` starts with.
fn token_bytes(code: &str) -> usize {
    let bytes = code.as_bytes();
    let is_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    let first = bytes[0];
    let mut length = 1;
    if first == b'"' || first == b'\'' {
        while length < bytes.len() && bytes[length] != first {
            length += if bytes[length] == b'\\' { 2 } else { 1 };
        }
        return bytes.len().min(length + 1);
    }
    if is_word(first) {
        let is_exponent_sign = |index: usize| {
            let (digits, exponent) = bytes.split_at(index - 1);
            first.is_ascii_digit()
                && matches!(exponent, [b'e' | b'E', b'-' | b'+', b'0'..=b'9', ..])
                && digits.iter().all(u8::is_ascii_digit)
        };
        while length < bytes.len() && (is_word(bytes[length]) || is_exponent_sign(length)) {
            length += 1;
        }
        return length;
    }
    if ["//", "**", "==", "!=", ">=", "<="].iter().any(|operator| code.starts_with(operator)) {
        return 2;
    }
    code.ceil_char_boundary(1)
}
