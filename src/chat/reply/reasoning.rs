//! Splits `<think>reasoning</think>answer`.
//!
//! Only a tag at the very start opens the reasoning, so an answer can talk about the tag. The white space next to the
//! tags belongs to the format, and templates write it again, so it is dropped.

use super::start_of_unfinished;

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";

/// Where a prompt leaves the reasoning: some templates open it themselves, and some close it again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Thinking {
    Open,
    Possible,
    Closed,
}

impl Thinking {
    pub fn after(prompt: &str, model_reasons: bool) -> Self {
        match prompt.trim_end() {
            prompt if prompt.ends_with(OPEN) => Self::Open,
            prompt if model_reasons && !prompt.ends_with(CLOSE) => Self::Possible,
            _ => Self::Closed,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Start,
    AfterOpen,
    Reasoning,
    AfterClose,
    Answer,
}

#[derive(Clone, Debug)]
pub struct ReasoningSplitter {
    place: Place,
    /// A tag that ends the reasoning too, and is part of the answer.
    call_tag: Option<&'static str>,
    /// Text that may turn out to be a tag, or the white space before one.
    held: String,
}

impl ReasoningSplitter {
    pub fn new(thinking: Thinking, call_tag: Option<&'static str>) -> Self {
        let place = if thinking == Thinking::Open { Place::AfterOpen } else { Place::Start };
        Self { place, call_tag, held: String::new() }
    }

    /// Takes everything for the answer.
    pub fn off() -> Self {
        Self { place: Place::Answer, call_tag: None, held: String::new() }
    }

    /// The reasoning and the answer that are now certain.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, String) {
        let text = std::mem::take(&mut self.held) + text;
        let (mut rest, mut reasoning) = (text.as_str(), "");
        let call_tag = self.call_tag;
        let ends = || [CLOSE].into_iter().chain(call_tag);
        loop {
            let trimmed = rest.trim_start();
            (self.place, rest) = match self.place {
                Place::Start => match trimmed.strip_prefix(OPEN) {
                    Some(inside) => (Place::AfterOpen, inside),
                    None if OPEN.starts_with(trimmed) && !is_last => break,
                    None => (Place::Answer, rest),
                },
                Place::AfterOpen | Place::AfterClose if trimmed.is_empty() => break,
                Place::AfterOpen => (Place::Reasoning, trimmed),
                Place::Reasoning => match ends().filter_map(|end| rest.find(end)).min() {
                    Some(end) => {
                        reasoning = rest[..end].trim_end();
                        (Place::AfterClose, rest[end..].strip_prefix(CLOSE).unwrap_or(&rest[end..]))
                    }
                    None => {
                        let unfinished = ends().map(|end| start_of_unfinished(end, rest)).min();
                        let certain = unfinished.filter(|_| !is_last).unwrap_or(rest.len());
                        (reasoning, rest) = rest.split_at(rest[..certain].trim_end().len());
                        break;
                    }
                },
                Place::AfterClose => (Place::Answer, trimmed),
                Place::Answer => return (reasoning.into(), rest.into()),
            };
        }
        self.held = rest.into();
        (reasoning.into(), String::new())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::chat::testing::{pieces, seeded};

    fn after(prompt: &str) -> ReasoningSplitter {
        ReasoningSplitter::new(Thinking::after(prompt, true), Some("<call>"))
    }

    #[test]
    fn splits_by_the_tags_and_the_prompt() {
        let cases = [
            ("", "\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
            ("assistant\n<think>\n", "a</think>b</think>", "a", "b</think>"),
            ("assistant\n<think></think>", "a", "", "a"),
            ("", " a <think>b</think>", "", " a <think>b</think>"),
            ("", "<think>cut short</thi", "cut short</thi", ""),
            ("", "<thi", "", "<thi"),
            ("<think>", "a\n<call>b", "a", "<call>b"),
        ];
        for (prompt, reply, reasoning, answer) in cases {
            assert_eq!(after(prompt).push(reply, true), (reasoning.into(), answer.into()));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_cutting_splits_alike(
            prompt in "(<think>\n)?",
            pieces in pieces("(<think>|</think>|<call>|</th|<|\n| |a|歪){0,10}"),
        ) {
            let mut splitter = after(&prompt);
            let mut given: Vec<_> = pieces.iter().map(|piece| splitter.push(piece, false)).collect();
            given.push(splitter.push("", true));
            let streamed: (String, String) = given.into_iter().unzip();
            prop_assert_eq!(streamed, after(&prompt).push(&pieces.concat(), true));
        }
    }
}
