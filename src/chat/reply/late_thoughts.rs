//! Takes Gemma 4's thought channel out of the text of an answer.
//!
//! That model sometimes opens the channel again after its answer has begun, or closes one that it has not opened.

use std::mem::take;

use super::parser::Part;
use super::reasoning::{ReasoningTags, ReasoningTrimmer};
use crate::chat::calls::{Cursor, Decided, Piece};

/// The token that opens a channel. The channel's name follows it as ordinary text, or is forgotten.
pub const CHANNEL_OPEN: &str = "<|channel>";

const TAGS: ReasoningTags = ReasoningTags::GEMMA_4;

#[derive(Clone, Debug, Default)]
pub struct LateThoughts {
    is_open: bool,
    /// The text that may turn out to be a tag.
    held: String,
}

impl LateThoughts {
    /// Adds more pieces of the answer to `parts`, with the thoughts in their text as reasoning.
    pub fn push(&mut self, pieces: Vec<Piece>, is_last: bool, trimmer: &mut ReasoningTrimmer, parts: &mut Vec<Part>) {
        for piece in pieces {
            if let Piece::Text(text) = piece {
                self.push_text(&text, false, trimmer, parts);
            } else {
                // A call ends a thought.
                self.push_text("", true, trimmer, parts);
                self.is_open = false;
                parts.push(Part::Answer(piece));
            }
        }
        if is_last {
            self.push_text("", true, trimmer, parts);
        }
    }

    fn push_text(&mut self, text: &str, is_last: bool, trimmer: &mut ReasoningTrimmer, parts: &mut Vec<Part>) {
        let text = take(&mut self.held) + text;
        let mut cursor = Cursor::new(&text, is_last);
        if self.read(&mut cursor, trimmer, parts).is_err() {
            self.held = cursor.rest().into();
        }
    }

    fn read(&mut self, cursor: &mut Cursor, trimmer: &mut ReasoningTrimmer, parts: &mut Vec<Part>) -> Decided<()> {
        while !cursor.is_at_end()? {
            if cursor.eat_any(&[TAGS.open, CHANNEL_OPEN])? {
                self.is_open = true;
                trimmer.begin_block();
            } else if cursor.eat(TAGS.close)? {
                self.is_open = false;
            } else {
                let text = [cursor.take_char(), cursor.take_until_start_of(&[TAGS.open, TAGS.close])].concat();
                parts.push(if self.is_open {
                    Part::Reasoning(trimmer.push(&text))
                } else {
                    Part::Answer(Piece::Text(text))
                });
            }
        }
        Ok(())
    }
}
