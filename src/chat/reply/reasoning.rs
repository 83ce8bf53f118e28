//! Splits `<think>reasoning</think>answer`, and the same with other families' tags.
//!
//! Only a tag at the very start opens the reasoning, so an answer can talk about the tag. The white space next to the
//! tags belongs to the format, and templates write it again, so it is dropped.

use std::mem::take;

use super::harmony;
use crate::chat::calls::{CallFormat, Cursor, Decided};

/// The tags around a family's reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What follows `open` in a block that has no reasoning, up to where the answer starts.
    pub empty_ending: &'static str,
}

impl ReasoningTags {
    pub const THINK: Self = Self { open: "<think>", close: "</think>", empty_ending: "\n\n</think>\n\n" };
    pub const MISTRAL: Self = Self { open: "[THINK]", close: "[/THINK]", empty_ending: "[/THINK]" };
    pub const GEMMA_4: Self = Self { open: "<|channel>thought", close: "<channel|>", empty_ending: "\n<channel|>" };
    pub const HARMONY: Self =
        Self { open: "<|channel|>analysis<|message|>", close: harmony::END, empty_ending: harmony::NEXT_MESSAGE };

    /// The tags of a model whose template has this `source` and writes its calls in this format.
    pub fn of_template(source: &str, calls: Option<CallFormat>) -> Self {
        if calls == Some(CallFormat::HARMONY) {
            return Self::HARMONY;
        }
        let known = [Self::GEMMA_4, Self::MISTRAL].into_iter().find(|tags| source.contains(tags.close));
        known.unwrap_or(Self::THINK)
    }
}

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
    pub fn of_new_turn(prompt: &str, tags: ReasoningTags, model_reasons: bool) -> Self {
        let prompt = prompt.trim_end();
        let has_empty_block = prompt.strip_suffix(tags.empty_ending).is_some_and(|rest| rest.ends_with(tags.open));
        if prompt.ends_with(tags.open) {
            Self::InReasoning
        } else if model_reasons && !prompt.ends_with(tags.close) && !has_empty_block {
            Self::MayReason
        } else {
            Self::NoReasoning
        }
    }

    /// The start of a reply that continues the assistant's `content`, with which `prompt` ends.
    pub fn of_continuation(prompt: &str, content: &str, tags: ReasoningTags, model_reasons: bool) -> Self {
        // Harmony's templates put the content into a final message, whose header they have written.
        if tags == ReasoningTags::HARMONY {
            return Self::ContinuedAnswer;
        }
        let content = content.trim();
        if content.is_empty() || content == tags.open || content.ends_with(tags.close) {
            return Self::of_new_turn(prompt, tags, model_reasons);
        }
        // Only the tag that opens this message counts, and not one that an earlier message mentions.
        let before_content = prompt.trim_end().strip_suffix(content).unwrap_or_default();
        let is_opened = content.starts_with(tags.open) || before_content.trim_end().ends_with(tags.open);
        if is_opened && !content.contains(tags.close) { Self::ContinuedReasoning } else { Self::ContinuedAnswer }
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
    tags: ReasoningTags,
    state: State,
    /// The text that may turn out to be a tag.
    held: String,
}

impl ReasoningSplitter {
    pub fn new(start: ReplyStart, tags: ReasoningTags) -> Self {
        let state = match start {
            ReplyStart::InReasoning => State::Start { is_open: true },
            ReplyStart::MayReason | ReplyStart::NoReasoning => State::Start { is_open: false },
            ReplyStart::ContinuedReasoning => State::Reasoning,
            ReplyStart::ContinuedAnswer => State::Answer,
        };
        Self { tags, state, held: String::new() }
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
            if ahead.eat(self.tags.open)? {
                *cursor = ahead;
                self.state = State::Reasoning;
            } else if is_open || ahead.sees(self.tags.close)? {
                self.state = State::Reasoning;
            } else {
                self.state = State::Answer;
            }
        }
        while self.state == State::Reasoning {
            split.reasoning.push_str(cursor.take_until_start_of(&[self.tags.close]));
            if cursor.is_at_end()? {
                return Ok(());
            } else if cursor.eat(self.tags.close)? {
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

/// Drops the white space around each block of streamed reasoning, and puts a line break between two blocks.
#[derive(Clone, Debug)]
pub struct ReasoningTrimmer {
    /// Whether white space at the start of a block is still being dropped.
    trims_start: bool,
    /// The white space at the end of the reasoning so far, which is dropped if no more reasoning follows.
    held_space: String,
}

impl ReasoningTrimmer {
    pub fn new(start: ReplyStart) -> Self {
        Self { trims_start: start != ReplyStart::ContinuedReasoning, held_space: String::new() }
    }

    /// Takes more reasoning, and gives the part that stays.
    pub fn push(&mut self, text: &str) -> String {
        let text = if self.trims_start { text.trim_start() } else { text };
        let (words, space) = text.split_at(text.trim_end().len());
        let mut kept = String::new();
        if !words.is_empty() {
            self.trims_start = false;
            kept = take(&mut self.held_space) + words;
        }
        self.held_space.push_str(space);
        kept
    }

    pub fn begin_block(&mut self) {
        if !self.trims_start {
            *self = Self { trims_start: true, held_space: "\n".into() };
        }
    }
}
