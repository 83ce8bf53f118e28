//! The items of a response's `output`.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::Value;

use super::tools::{CUSTOM_ARGUMENT, Declared};
use crate::protocol::blocks::{Block, BlockKind};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize)]
pub struct OutputItem<'a> {
    pub id: String,
    status: Status,
    #[serde(flatten)]
    pub body: ItemBody<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ItemBody<'a> {
    Reasoning {
        summary: [(); 0],
        content: Vec<ContentPart<'a>>,
    },
    Message {
        role: &'static str,
        content: Vec<ContentPart<'a>>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: Call<'a>,
        arguments: &'a str,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: Call<'a>,
        input: String,
    },
}

#[derive(Serialize)]
pub struct Call<'a> {
    call_id: String,
    pub name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentPart<'a> {
    ReasoningText { text: &'a str },
    OutputText { text: &'a str, annotations: [(); 0], logprobs: [(); 0] },
}

impl<'a> ContentPart<'a> {
    /// The part of a block of reasoning or text that holds `text`. A call has no parts.
    pub fn of(kind: &BlockKind, text: &'a str) -> Option<Self> {
        match kind {
            BlockKind::Reasoning => Some(Self::ReasoningText { text }),
            BlockKind::Text => Some(Self::OutputText { text, annotations: [], logprobs: [] }),
            BlockKind::Call { .. } => None,
        }
    }
}

impl<'a> OutputItem<'a> {
    /// The item of a block that has just opened, which has no content.
    pub fn opened(block: &'a Block, tools: &'a HashMap<String, Declared>) -> Self {
        Self::new(block, tools, None, Status::InProgress)
    }

    /// The item of a block that has closed.
    pub fn closed(block: &'a Block, tools: &'a HashMap<String, Declared>) -> Self {
        let status = if block.is_cut_short { Status::Incomplete } else { Status::Completed };
        Self::new(block, tools, Some(&block.text), status)
    }

    fn new(block: &'a Block, tools: &'a HashMap<String, Declared>, text: Option<&'a str>, status: Status) -> Self {
        let content = Vec::from_iter(text.and_then(|text| ContentPart::of(&block.kind, text)));
        let (prefix, body) = match &block.kind {
            BlockKind::Reasoning => ("rs", ItemBody::Reasoning { summary: [], content }),
            BlockKind::Text => ("msg", ItemBody::Message { role: "assistant", content }),
            BlockKind::Call { name } => {
                let declared = tools.get(name);
                let call = Call {
                    call_id: format!("call_{}", block.id),
                    name: declared.map_or(name, |tool| &tool.name),
                    namespace: declared.and_then(|tool| tool.namespace.as_deref()),
                };
                let arguments = text.unwrap_or_default();
                if declared.is_some_and(|tool| tool.is_custom) {
                    ("ctc", ItemBody::CustomToolCall { call, input: custom_input(arguments) })
                } else {
                    ("fc", ItemBody::FunctionCall { call, arguments })
                }
            }
        };
        Self { id: format!("{prefix}_{}", block.id), status, body }
    }
}

/// The free text in the arguments of a custom tool. If the model wrote anything else, the tool gets all that it wrote.
fn custom_input(arguments: &str) -> String {
    let parsed: Value = arguments.parse().unwrap_or_default();
    parsed[CUSTOM_ARGUMENT].as_str().unwrap_or(arguments).into()
}
