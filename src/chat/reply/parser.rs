//! Sorts the streamed text of a reply into reasoning, plain text and tool calls.

use std::mem::take;

use super::calls_in_reasoning::CallsInReasoning;
use super::reasoning::{ReasoningSplitter, ReplyStart, THINK_CLOSE, THINK_OPEN};
use crate::FinishReason;
use crate::chat::calls::{CallFormat, CallParser, CallSyntax, Piece};

/// What one push has settled, in this order.
#[derive(Debug, Default)]
pub struct Parsed {
    pub reasoning: String,
    /// Whether `</think>` came.
    pub has_closed_reasoning: bool,
    pub answer: Vec<Piece>,
}

/// The result does not depend on how the text is cut, and takes time in proportion to the text.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    splitter: ReasoningSplitter,
    /// Whether white space at the start of the reasoning is still being dropped.
    trims_reasoning: bool,
    /// The white space at the end of the reasoning so far, which is dropped if no more reasoning follows.
    reasoning_space: String,
    /// Whether white space at the start of the answer is still being dropped.
    trims_answer: bool,
    /// The parser of the answer, if there are tools.
    calls: Option<CallParser>,
    /// The watcher of the reasoning, if there are tools, until it is known whether the reasoning made a call.
    calls_in_reasoning: Option<CallsInReasoning>,
    /// The answer so far, if the reasoning ended with a call. The whole answer decides whether that was a draft.
    held_answer: Option<String>,
}

impl ReplyParser {
    /// `syntax` is `None` if no tool may be called.
    pub fn new(start: ReplyStart, syntax: Option<&CallSyntax>) -> Self {
        Self {
            splitter: ReasoningSplitter::new(start),
            trims_reasoning: start != ReplyStart::ContinuedReasoning,
            reasoning_space: String::new(),
            trims_answer: false,
            calls: syntax.map(CallParser::for_answer),
            calls_in_reasoning: syntax.map(CallsInReasoning::new),
            held_answer: None,
        }
    }

    /// Makes a parser for which every tag is plain text.
    pub fn plain() -> Self {
        Self::new(ReplyStart::ContinuedAnswer, None)
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.splitter.is_in_reasoning()
    }

    pub fn is_in_answer(&self) -> bool {
        self.splitter.is_in_answer()
    }

    /// Whether the text so far ends inside a tool call.
    pub fn is_in_call(&self) -> bool {
        self.calls_in_reasoning.as_ref().is_some_and(CallsInReasoning::is_in_call)
            || self.calls.as_ref().is_some_and(CallParser::is_in_call)
    }

    /// Whether a special token counts as text here. The tags do, and inside a call every token does, since an argument
    /// may well spell one out.
    pub fn wants_special_token(&self, token: &str) -> bool {
        is_tag(token) || self.is_in_call()
    }

    /// Takes more text. `ending` is set with the last text.
    pub fn push(&mut self, text: &str, ending: Option<FinishReason>) -> Parsed {
        let split = self.splitter.push(text, ending.is_some());
        let mut parsed = Parsed { has_closed_reasoning: split.has_closed, ..Parsed::default() };
        self.trims_answer |= split.has_closed;

        let Some(mut calls) = self.calls_in_reasoning.take() else {
            self.push_reasoning(&split.reasoning, &mut parsed);
            self.push_answer(&split.answer, ending, &mut parsed);
            return parsed;
        };
        self.push_reasoning(&calls.push(&split.reasoning), &mut parsed);
        if split.has_closed && calls.ends_with_call() {
            self.held_answer = Some(String::new());
        }
        if let Some(answer) = &mut self.held_answer {
            answer.push_str(&split.answer);
        }

        let is_undecided = self.held_answer.is_some() || !self.splitter.is_in_answer();
        if is_undecided && ending.is_none() {
            self.calls_in_reasoning = Some(calls);
            return parsed;
        }
        let held_answer = self.held_answer.take();
        self.push_answer(held_answer.as_ref().unwrap_or(&split.answer), ending, &mut parsed);
        let real = match (ending, held_answer) {
            (Some(reason), Some(answer)) => with_calls_before_answer(&calls, &answer, &parsed.answer, reason),
            (Some(reason), None) if is_undecided => calls.real_calls_at_end(reason),
            _ => None,
        };
        match real {
            Some(pieces) => parsed.answer = pieces,
            None => self.push_reasoning(&calls.release(), &mut parsed),
        }
        parsed
    }

    fn push_reasoning(&mut self, text: &str, parsed: &mut Parsed) {
        let text = if self.trims_reasoning { text.trim_start() } else { text };
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            self.trims_reasoning = false;
            parsed.reasoning.push_str(&take(&mut self.reasoning_space));
            parsed.reasoning.push_str(words);
        }
        self.reasoning_space.push_str(space);
    }

    fn push_answer(&mut self, text: &str, ending: Option<FinishReason>, parsed: &mut Parsed) {
        let text = if self.trims_answer { text.trim_start() } else { text };
        self.trims_answer &= text.is_empty();
        match &mut self.calls {
            Some(parser) => parsed.answer = parser.push(text, ending),
            None if text.is_empty() => {}
            None => parsed.answer.push(Piece::Text(text.into())),
        }
    }
}

/// The pieces of the whole answer, if the calls with which the reasoning ended are real. `answer` is the text after
/// `</think>`, and `answer_pieces` is what it means by itself.
fn with_calls_before_answer(
    calls: &CallsInReasoning,
    answer: &str,
    answer_pieces: &[Piece],
    reason: FinishReason,
) -> Option<Vec<Piece>> {
    if answer_pieces.iter().any(|piece| matches!(piece, Piece::Call(_))) {
        return None;
    }
    match calls.calls_before_close() {
        Some(pieces) => Some([&pieces, answer_pieces].concat()),
        None => calls.calls_around_close(answer, reason),
    }
}

/// Whether a special token is a tag that the parsers look for.
pub fn is_tag(token: &str) -> bool {
    [THINK_OPEN, THINK_CLOSE].contains(&token) || CallFormat::is_tag(token)
}
