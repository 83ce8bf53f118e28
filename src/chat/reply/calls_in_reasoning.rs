//! Tells a call that a model makes without closing its reasoning from one that it only mentions or drafts.
//!
//! Both start alike, so the reasoning is held from the start of a call until what follows settles the matter:
//!
//! | after the call | meaning |
//! |---|---|
//! | the end of the turn, with no `</think>` | a real call |
//! | `</think>` at once, and an answer with no call of its own | a real call |
//! | more reasoning and then `</think>`, or an answer with a call | a draft, which stays reasoning |

use std::mem::take;

use crate::FinishReason;
use crate::chat::calls::{CallParser, CallSyntax, Piece};

#[derive(Clone, Debug)]
pub struct CallsInReasoning {
    parser: CallParser,
    /// The reasoning that has not been released, as it was written.
    held: String,
    /// What `held` means if its calls are real. It is empty until a call starts.
    pieces: Vec<Piece>,
}

impl CallsInReasoning {
    pub fn new(syntax: &CallSyntax) -> Self {
        Self { parser: CallParser::for_reasoning(syntax), held: String::new(), pieces: Vec::new() }
    }

    /// Takes more reasoning, and gives the part that is surely no call.
    pub fn push(&mut self, text: &str) -> String {
        self.held.push_str(text);
        let mut released_bytes = 0;
        for piece in self.parser.push(text, None) {
            match piece {
                Piece::Text(text) if self.pieces.is_empty() => released_bytes += text.len(),
                piece => self.pieces.push(piece),
            }
        }
        self.held.drain(..released_bytes).collect()
    }

    /// Whether the reasoning so far ends inside a call.
    pub fn is_in_call(&self) -> bool {
        self.ends_with_call() && self.parser.is_in_call()
    }

    /// Whether the reasoning so far ends inside a call or right after one.
    pub fn ends_with_call(&self) -> bool {
        self.pieces.last().is_some_and(|piece| !matches!(piece, Piece::Text(_)))
    }

    /// Gives all that is held, which has turned out to be reasoning.
    pub fn release(&mut self) -> String {
        take(&mut self.held)
    }

    /// The pieces from the first call on, if the calls are real. The reply has ended without `</think>`.
    pub fn real_calls_at_end(&self, reason: FinishReason) -> Option<Vec<Piece>> {
        let pieces = self.pieces_after("", reason);
        let starts_with_call = matches!(pieces.first(), Some(Piece::Call(_)));
        // If the token limit cuts reasoning that went on after a call, `</think>` was probably still to come.
        (starts_with_call && (reason == FinishReason::Stop || self.ends_with_call())).then_some(pieces)
    }

    /// The calls, if they are whole where `</think>` follows them.
    pub fn calls_before_close(&self) -> Option<Vec<Piece>> {
        Some(self.pieces_after("", FinishReason::Stop)).filter(|pieces| are_closed_calls(pieces))
    }

    /// The pieces from the first call on, if the calls are whole with `rest` read as part of them. It starts with
    /// `</think>`, which then stood inside an argument.
    pub fn calls_around_close(&self, rest: &str, reason: FinishReason) -> Option<Vec<Piece>> {
        Some(self.pieces_after(rest, reason)).filter(|pieces| are_closed_calls(pieces))
    }

    fn pieces_after(&self, last_text: &str, reason: FinishReason) -> Vec<Piece> {
        [self.pieces.clone(), self.parser.clone().push(last_text, Some(reason))].concat()
    }
}

fn are_closed_calls(pieces: &[Piece]) -> bool {
    matches!(pieces.first(), Some(Piece::Call(_))) && !pieces.contains(&Piece::CallEnd { is_closed: false })
}
