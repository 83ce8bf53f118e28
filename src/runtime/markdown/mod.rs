//! Parses the Markdown that models write into one tree, which both apps draw.
//!
//! comrak does the parsing. CommonMark was made for authors who see the result and escape what needs it, and a model
//! does neither, so two passes come first: `fences` mends code blocks, and `masking` hides the characters of
//! arithmetic, paths and prices that would be taken for markup. HTML stays text, and an image becomes a link.

mod fences;
mod formulas;
mod links;
mod masking;
mod spans;
#[cfg(test)]
mod tests;
mod tree;

use comrak::{Arena, Options};
use fences::Piece;
use serde::Serialize;
use unicode_bidi::{BidiClass, bidi_class};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Block {
    Paragraph {
        direction: Direction,
        spans: Vec<Span>,
    },
    /// A heading, with its level from 1 to 6.
    Heading {
        level: u8,
        direction: Direction,
        spans: Vec<Span>,
    },
    /// A block of code, without its last line break.
    Code {
        language: String,
        code: String,
    },
    /// A display formula in TeX, without its delimiters.
    Math {
        source: String,
    },
    Quote {
        direction: Direction,
        blocks: Vec<Block>,
    },
    /// A list whose numbers begin at `start`, or else one with bullets.
    List {
        direction: Direction,
        start: Option<usize>,
        items: Vec<Item>,
    },
    /// The cells are `rows[row][column]`, and the first row is the heading.
    Table {
        direction: Direction,
        alignments: Vec<Option<Alignment>>,
        rows: Vec<Vec<Vec<Span>>>,
    },
    Rule,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Item {
    /// Whether the task is done, if the item is one.
    pub checked: Option<bool>,
    pub blocks: Vec<Block>,
}

/// A run of text in one style. A line break is `\n`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Span {
    pub text: String,
    #[serde(rename = "bold", skip_serializing_if = "std::ops::Not::not")]
    pub is_bold: bool,
    #[serde(rename = "italic", skip_serializing_if = "std::ops::Not::not")]
    pub is_italic: bool,
    #[serde(rename = "struck", skip_serializing_if = "std::ops::Not::not")]
    pub is_struck: bool,
    #[serde(rename = "code", skip_serializing_if = "std::ops::Not::not")]
    pub is_code: bool,
    /// Whether the text is a formula in TeX, without its delimiters.
    #[serde(rename = "math", skip_serializing_if = "std::ops::Not::not")]
    pub is_math: bool,
    /// A web address. Any other link could start a program, and stays text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Alignment {
    Left,
    Center,
    Right,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ltr,
    Rtl,
}

impl Direction {
    /// Returns the direction of most of the words. The first word alone would not do, since it is often a Latin name;
    /// it only settles a tie.
    pub fn of(text: &str) -> Self {
        let of_letter = |letter| match bidi_class(letter) {
            BidiClass::L => Some(Self::Ltr),
            BidiClass::R | BidiClass::AL => Some(Self::Rtl),
            _ => None,
        };
        let words: Vec<_> = text.split_whitespace().filter_map(|word| word.chars().find_map(of_letter)).collect();
        let right_to_left = words.iter().filter(|word| **word == Self::Rtl).count();
        let votes = 2 * right_to_left + usize::from(words.first() == Some(&Self::Rtl));
        if votes > words.len() { Self::Rtl } else { Self::Ltr }
    }
}

/// Parses Markdown. The text may stop anywhere, as a reply that is being written does.
pub fn parse(text: &str) -> Vec<Block> {
    let text = masking::without_masks(&text.replace("\r\n", "\n").replace('\r', "\n"));
    let masked: String = fences::split(&text)
        .into_iter()
        .map(|piece| match piece {
            Piece::Prose(prose) => masking::mask(prose),
            Piece::Code(code) => code,
        })
        .collect();
    let arena = Arena::new();
    tree::blocks(comrak::parse_document(&arena, &masked, &options()), &masked)
}

/// Returns the text with each code block written so that any Markdown reader ends it where [`parse`] does.
pub fn with_closed_fences(text: &str) -> String {
    let text_of = |piece| match piece {
        Piece::Prose(prose) => String::from(prose),
        Piece::Code(code) => code,
    };
    fences::split(text).into_iter().map(text_of).collect()
}

fn options() -> Options<'static> {
    let mut options = Options::default();
    options.extension.table = true;
    options.extension.strikethrough = true;
    options.extension.tasklist = true;
    options.extension.cjk_friendly_emphasis = true;
    options.extension.math_dollars = true;
    options.extension.math_dollars_block = true;
    options.extension.math_latex = true;
    options.extension.math_latex_block = true;
    options
}
