//! From generated tokens to the events of a reply.
//!
//! The [`ReplyDecoder`] chains three stages. The incremental detokenizer turns ids into characters. The reply parser
//! sorts those into reasoning, plain text and tool calls. The stop strings then end the plain text, and nothing else.

mod block_parser;
mod calls_in_reasoning;
mod decoder;
mod detokenizer;
pub(super) mod harmony;
mod late_thoughts;
mod parser;
mod reasoning;
mod stop;
#[cfg(test)]
mod tests;
mod thinking_budget;

pub use decoder::ReplyDecoder;
pub use parser::{ReplyParser, is_tag};
pub use reasoning::{ReasoningTags, ReplyStart};
use serde_json::Value;
pub use thinking_budget::ThinkingBudget;

use super::{Message, Role};
use crate::FinishReason;

/// A piece of a reply. The pieces of one kind add up to that field of the [`Reply`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// A tool call begins, with the function's name.
    Call(String),
    /// More of the latest call's arguments.
    Arguments(String),
    /// The last event.
    Done(FinishReason),
}

/// All that a decoder has given out.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The answer, without special tokens or the stop string.
    pub text: String,
    /// What stood between `<think>` and `</think>`, or in their place in the model's format, trimmed.
    pub reasoning: String,
    /// The calls, in the order in which they were written.
    pub tool_calls: Vec<ToolCall>,
    /// The stop string that ended the reply.
    pub stop_string: Option<String>,
    /// The generated tokens, with the end token if there was one.
    pub ids: Vec<u32>,
    /// How many of the tokens came up to the end of the reasoning.
    pub reasoning_tokens: usize,
    /// Why the reply ended, once it has.
    pub finish_reason: Option<FinishReason>,
}

/// A function that the model wants called.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// The arguments as a JSON object. The JSON is unfinished or invalid if the call was cut short or malformed.
    pub arguments: String,
    /// Whether the model closed the call and `arguments` is a valid JSON object. Run no call for which this is false.
    pub is_complete: bool,
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        let reasoning = Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty());
        let mut message = Self { reasoning, ..Self::new(Role::Assistant, reply.text) };
        for (index, ToolCall { name, arguments, .. }) in reply.tool_calls.iter().enumerate() {
            message.add_call(&format!("call_{index}"), name, Value::String(arguments.clone()));
        }
        message
    }
}
