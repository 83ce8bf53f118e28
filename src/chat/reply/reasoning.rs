//! Splits `<think>reasoning</think>answer`.
//!
//! Only a tag at the very start opens the reasoning, so an answer can talk about the tag. The white space next to the
//! tags belongs to the format, and templates write it again, so it is dropped.

use std::mem::take;

use crate::chat::calls::{Cursor, Decided};

pub const THINK_OPEN: &str = "<think>";
pub const THINK_CLOSE: &str = "</think>";

/// Where a prompt leaves the reply. Some templates open the reasoning themselves, and some close it again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplyStart {
    /// The prompt has just opened the reasoning.
    InReasoning,
    /// The model decides whether it reasons.
    MayReason,
    /// The model is not expected to reason.
    NoReasoning,
    /// The reply continues reasoning that has begun.
    ContinuedReasoning,
    /// The reply continues an answer that has begun.
    ContinuedAnswer,
}

impl ReplyStart {
    /// The start of a new turn after `prompt`. `model_reasons` says whether the template knows of reasoning.
    pub fn of_new_turn(prompt: &str, model_reasons: bool) -> Self {
        let prompt = prompt.trim_end();
        if prompt.ends_with(THINK_OPEN) {
            Self::InReasoning
        } else if model_reasons && !prompt.ends_with(THINK_CLOSE) {
            Self::MayReason
        } else {
            Self::NoReasoning
        }
    }

    /// The start of a reply that continues the assistant's `content`, with which `prompt` ends.
    pub fn of_continuation(prompt: &str, content: &str, model_reasons: bool) -> Self {
        let content = content.trim();
        if content.is_empty() || content == THINK_OPEN || content.ends_with(THINK_CLOSE) {
            return Self::of_new_turn(prompt, model_reasons);
        }
        // Only the tag that opens this message counts, and not one that an earlier message mentions.
        let before_content = prompt.trim_end().strip_suffix(content).unwrap_or_default();
        let is_opened = content.starts_with(THINK_OPEN) || before_content.trim_end().ends_with(THINK_OPEN);
        if is_opened && !content.contains(THINK_CLOSE) { Self::ContinuedReasoning } else { Self::ContinuedAnswer }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// Nothing but white space has come. `is_open` says whether the prompt opened the reasoning.
    Start {
        is_open: bool,
    },
    Reasoning,
    Answer,
}

/// The text that one push has settled.
#[derive(Debug, Default)]
pub struct Split {
    pub reasoning: String,
    /// Whether the closing tag came, after `reasoning` and before `answer`.
    pub has_closed: bool,
    pub answer: String,
}

/// Finds the tags of the reasoning in streamed text. It leaves the white space inside and after them to its caller.
#[derive(Clone, Debug)]
pub struct ReasoningSplitter {
    state: State,
    /// The text that may turn out to be a tag.
    held: String,
}

impl ReasoningSplitter {
    pub fn new(start: ReplyStart) -> Self {
        let state = match start {
            ReplyStart::InReasoning => State::Start { is_open: true },
            ReplyStart::MayReason | ReplyStart::NoReasoning => State::Start { is_open: false },
            ReplyStart::ContinuedReasoning => State::Reasoning,
            ReplyStart::ContinuedAnswer => State::Answer,
        };
        Self { state, held: String::new() }
    }

    pub fn is_in_reasoning(&self) -> bool {
        matches!(self.state, State::Start { is_open: true } | State::Reasoning)
    }

    pub fn is_in_answer(&self) -> bool {
        self.state == State::Answer
    }

    pub fn push(&mut self, text: &str, is_last: bool) -> Split {
        let text = take(&mut self.held) + text;
        let mut cursor = Cursor::new(&text, is_last);
        let mut split = Split::default();
        if self.read(&mut cursor, &mut split).is_err() {
            self.held = cursor.rest().into();
        }
        split
    }

    fn read(&mut self, cursor: &mut Cursor, split: &mut Split) -> Decided<()> {
        if let State::Start { is_open } = self.state {
            // A model may repeat the tag that its prompt ends with.
            let mut ahead = *cursor;
            ahead.skip_gap()?;
            if ahead.eat(THINK_OPEN)? {
                *cursor = ahead;
                self.state = State::Reasoning;
            } else if is_open || ahead.sees(THINK_CLOSE)? {
                self.state = State::Reasoning;
            } else {
                self.state = State::Answer;
            }
        }
        while self.state == State::Reasoning {
            split.reasoning.push_str(cursor.take_while(|character| character != '<'));
            if cursor.is_at_end()? {
                return Ok(());
            } else if cursor.eat(THINK_CLOSE)? {
                split.has_closed = true;
                self.state = State::Answer;
            } else {
                split.reasoning.push_str(cursor.take_char());
            }
        }
        split.answer = cursor.rest().into();
        Ok(())
    }
}
