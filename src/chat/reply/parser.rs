//! Sorts the streamed text of a reply into reasoning, plain text and tool calls.

use super::block_parser::BlockParser;
use super::harmony::{self, HarmonyParser};
use super::late_thoughts::CHANNEL_OPEN;
use super::reasoning::{ReasoningTags, ReplyStart};
use crate::FinishReason;
use crate::chat::calls::{CallFormat, CallSyntax, Piece};

/// A stretch of a reply that the parser has settled. Its text may be empty.
#[derive(Debug)]
pub enum Part {
    Reasoning(String),
    /// The reasoning has ended with this tag.
    ReasoningEnd(&'static str),
    Answer(Piece),
}

/// The result does not depend on how the text is cut, and takes time in proportion to the text.
#[derive(Clone, Debug)]
pub enum ReplyParser {
    Block(Box<BlockParser>),
    Harmony(Box<HarmonyParser>),
}

impl ReplyParser {
    /// `syntax` is `None` if no tool may be called. If the answer `has_schema`, the tags in its strings are text.
    pub fn new(start: ReplyStart, tags: ReasoningTags, syntax: Option<&CallSyntax>, has_schema: bool) -> Self {
        if tags == ReasoningTags::HARMONY {
            Self::Harmony(Box::new(HarmonyParser::new(start, syntax, has_schema)))
        } else {
            Self::Block(Box::new(BlockParser::new(start, tags, syntax, has_schema)))
        }
    }

    /// Makes a parser for which every tag is plain text.
    pub fn plain() -> Self {
        Self::new(ReplyStart::ContinuedAnswer, ReasoningTags::THINK, None, false)
    }

    pub fn is_in_reasoning(&self) -> bool {
        match self {
            Self::Block(parser) => parser.is_in_reasoning(),
            Self::Harmony(parser) => parser.is_in_reasoning(),
        }
    }

    /// Whether the reply has left its reasoning behind.
    pub fn is_in_answer(&self) -> bool {
        match self {
            Self::Block(parser) => parser.is_in_answer(),
            Self::Harmony(parser) => parser.is_in_answer(),
        }
    }

    /// Whether the text so far ends inside a tool call.
    pub fn is_in_call(&self) -> bool {
        match self {
            Self::Block(parser) => parser.is_in_call(),
            Self::Harmony(parser) => parser.is_in_call(),
        }
    }

    /// Whether a special token counts as text here. The tags do, and inside a call every token does, since an argument
    /// may well spell one out.
    pub fn wants_special_token(&self, token: &str) -> bool {
        is_tag(token) || self.is_in_call()
    }

    /// Takes more text, and gives what it settles, in order. `ending` is set with the last text.
    pub fn push(&mut self, text: &str, ending: Option<FinishReason>) -> Vec<Part> {
        match self {
            Self::Block(parser) => parser.push(text, ending),
            Self::Harmony(parser) => parser.push(text, ending),
        }
    }
}

/// Whether a special token is a tag that the parsers look for.
pub fn is_tag(token: &str) -> bool {
    let reasoning_tags = [ReasoningTags::THINK, ReasoningTags::MISTRAL, ReasoningTags::GEMMA_4];
    reasoning_tags.iter().any(|tags| [tags.open, tags.close].contains(&token))
        || token == CHANNEL_OPEN
        || harmony::TAGS.contains(&token)
        || CallFormat::is_tag(token)
}
