//! Parses a reply that is a block of reasoning between two tags, and then an answer with calls in its text.

use super::calls_in_reasoning::CallsInReasoning;
use super::late_thoughts::LateThoughts;
use super::parser::Part;
use super::reasoning::{ReasoningSplitter, ReasoningTags, ReasoningTrimmer, ReplyStart};
use crate::FinishReason;
use crate::chat::calls::{CallParser, CallSyntax, Piece};

/// What one push has settled, in this order.
#[derive(Debug, Default)]
struct Parsed {
    reasoning: String,
    /// Whether the closing tag came.
    has_closed_reasoning: bool,
    answer: Vec<Piece>,
}

#[derive(Clone, Debug)]
pub struct BlockParser {
    tags: ReasoningTags,
    splitter: ReasoningSplitter,
    trimmer: ReasoningTrimmer,
    /// Whether white space at the start of the answer is still being dropped.
    trims_answer: bool,
    /// The parser of the answer, if there are tools.
    calls: Option<CallParser>,
    /// The watcher of the reasoning, if there are tools, until it is known whether the reasoning made a call.
    calls_in_reasoning: Option<CallsInReasoning>,
    /// The answer so far, if the reasoning ended with a call. The whole answer decides whether that was a draft.
    held_answer: Option<String>,
    late_thoughts: Option<LateThoughts>,
}

impl BlockParser {
    pub fn new(start: ReplyStart, tags: ReasoningTags, syntax: Option<&CallSyntax>, has_schema: bool) -> Self {
        Self {
            tags,
            splitter: ReasoningSplitter::new(start, tags),
            trimmer: ReasoningTrimmer::new(start),
            trims_answer: false,
            calls: syntax.map(CallParser::for_answer),
            calls_in_reasoning: syntax.map(CallsInReasoning::new),
            held_answer: None,
            late_thoughts: (tags == ReasoningTags::GEMMA_4 && !has_schema).then(LateThoughts::default),
        }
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

    /// Takes more text. `ending` is set with the last text.
    pub fn push(&mut self, text: &str, ending: Option<FinishReason>) -> Vec<Part> {
        let Parsed { reasoning, has_closed_reasoning, answer } = self.parse(text, ending);
        let mut parts = vec![Part::Reasoning(reasoning)];
        parts.extend(has_closed_reasoning.then_some(Part::ReasoningEnd(self.tags.close)));
        match &mut self.late_thoughts {
            Some(thoughts) => thoughts.push(answer, ending.is_some(), &mut self.trimmer, &mut parts),
            None => parts.extend(answer.into_iter().map(Part::Answer)),
        }
        parts
    }

    fn parse(&mut self, text: &str, ending: Option<FinishReason>) -> Parsed {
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
            (Some(reason), Some(answer)) => {
                with_calls_before_answer(&calls, &[self.tags.close, &answer].concat(), &parsed.answer, reason)
            }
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
        parsed.reasoning.push_str(&self.trimmer.push(text));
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

/// The pieces of the whole answer, if the calls with which the reasoning ended are real. `rest` is the text from
/// the closing tag on, and `answer_pieces` is what the answer means by itself.
fn with_calls_before_answer(
    calls: &CallsInReasoning,
    rest: &str,
    answer_pieces: &[Piece],
    reason: FinishReason,
) -> Option<Vec<Piece>> {
    if answer_pieces.iter().any(|piece| matches!(piece, Piece::Call(_))) {
        return None;
    }
    match calls.calls_before_close() {
        Some(pieces) => Some([&pieces, answer_pieces].concat()),
        None => calls.calls_around_close(rest, reason),
    }
}
