//! Splits `<think>reasoning</think>answer`.
//!
//! Only a tag at the very start opens the reasoning, so an answer can talk about the tag. The white space next to the
//! tags belongs to the format, and templates write it again, so it is dropped.

use super::start_of_unfinished;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";
pub const TAGS: [&str; 2] = [OPEN, CLOSE];

#[derive(Clone, Copy, Debug)]
enum Place {
    Start,
    AfterOpen,
    Reasoning,
    AfterClose,
    Answer,
}

#[derive(Debug)]
pub struct ReasoningSplitter {
    place: Place,
    /// Text that may turn out to be a tag, or the white space before one.
    held: String,
}

impl ReasoningSplitter {
    /// Starts where `prompt` left off: some templates open the reasoning themselves.
    pub fn after(prompt: &str) -> Self {
        let place = if prompt.trim_end().ends_with(OPEN) { Place::AfterOpen } else { Place::Start };
        Self { place, held: String::new() }
    }

    /// Takes everything for the answer.
    pub fn off() -> Self {
        Self { place: Place::Answer, held: String::new() }
    }

    /// The reasoning and the answer that are now certain.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, String) {
        let text = std::mem::take(&mut self.held) + text;
        let (mut rest, mut reasoning) = (text.as_str(), "");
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
                Place::Reasoning => match rest.split_once(CLOSE) {
                    Some((inside, after)) => {
                        reasoning = inside.trim_end();
                        (Place::AfterClose, after)
                    }
                    None => {
                        let certain = if is_last { rest.len() } else { start_of_unfinished(CLOSE, rest) };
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

    #[test]
    fn splits_by_the_tags_and_the_prompt() {
        let cases = [
            ("", "\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
            ("assistant\n<think>\n", "a</think>b</think>", "a", "b</think>"),
            ("assistant\n<think></think>", "a", "", "a"),
            ("", " a <think>b</think>", "", " a <think>b</think>"),
            ("", "<think>cut short</thi", "cut short</thi", ""),
            ("", "<thi", "", "<thi"),
        ];
        for (prompt, reply, reasoning, answer) in cases {
            assert_eq!(ReasoningSplitter::after(prompt).push(reply, true), (reasoning.into(), answer.into()));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_cutting_splits_alike(
            prompt in "(<think>\n)?",
            pieces in pieces("(<think>|</think>|</th|<|\n| |a|歪){0,10}"),
        ) {
            let mut splitter = ReasoningSplitter::after(&prompt);
            let mut given: Vec<_> = pieces.iter().map(|piece| splitter.push(piece, false)).collect();
            given.push(splitter.push("", true));
            let streamed: (String, String) = given.into_iter().unzip();
            prop_assert_eq!(streamed, ReasoningSplitter::after(&prompt).push(&pieces.concat(), true));
        }
    }
}
