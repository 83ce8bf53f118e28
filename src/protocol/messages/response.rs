//! A message, whole or as events.

use serde::Serialize;
use serde_json::{Value, json};

use super::MessagesRequest;
use crate::protocol::blocks::{Block, BlockChange, BlockKind, Blocks};
use crate::protocol::responder::{Ending, new_id, to_json};
use crate::protocol::{ApiError, Responder, SseEvent, Update, Usage};

/// The answer of `/v1/messages/count_tokens`.
#[derive(Serialize)]
pub struct TokenCount {
    pub input_tokens: usize,
}

pub struct MessageResponder {
    id: String,
    model: String,
    blocks: Blocks,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "message")]
struct Message<'a> {
    id: &'a str,
    role: &'static str,
    model: &'a str,
    content: Vec<ContentBlock<'a>>,
    #[serde(flatten)]
    stop: Stop<'a>,
    usage: MessageUsage,
}

#[derive(Serialize)]
struct Stop<'a> {
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock<'a> {
    Thinking { thinking: &'a str, signature: &'a str },
    Text { text: &'a str },
    ToolUse { id: String, name: &'a str, input: Value },
}

#[derive(Serialize)]
struct MessageUsage {
    /// Unlike OpenAI's count, this leaves out the cached tokens.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event<'a> {
    MessageStart { message: Message<'a> },
    ContentBlockStart { index: usize, content_block: ContentBlock<'a> },
    ContentBlockDelta { index: usize, delta: Delta<'a> },
    ContentBlockStop { index: usize },
    MessageDelta { delta: Stop<'a>, usage: MessageUsage },
    MessageStop,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Delta<'a> {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: &'a str },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'a str },
    #[serde(rename = "text_delta")]
    Text { text: &'a str },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: &'a str },
}

impl From<Event<'_>> for SseEvent {
    fn from(event: Event<'_>) -> Self {
        let name = match event {
            Event::MessageStart { .. } => "message_start",
            Event::ContentBlockStart { .. } => "content_block_start",
            Event::ContentBlockDelta { .. } => "content_block_delta",
            Event::ContentBlockStop { .. } => "content_block_stop",
            Event::MessageDelta { .. } => "message_delta",
            Event::MessageStop => "message_stop",
        };
        Self { name: Some(name.into()), data: to_json(&event) }
    }
}

impl From<Usage> for MessageUsage {
    fn from(usage: Usage) -> Self {
        let cached_tokens = usage.cached_tokens.unwrap_or(0);
        Self {
            input_tokens: usage.prompt_tokens - cached_tokens,
            cache_read_input_tokens: cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.generated_tokens,
        }
    }
}

impl MessageResponder {
    /// `model` is the name that the response gives.
    pub fn new(request: &MessagesRequest, model: String) -> Self {
        Self { id: new_id("msg_"), model, blocks: Blocks::new(request.hides_reasoning) }
    }

    fn message(&self, usage: Usage) -> Message<'_> {
        let content = self.blocks.list.iter().map(whole_block).collect();
        Message { id: &self.id, role: "assistant", model: &self.model, content, stop: self.stop(), usage: usage.into() }
    }

    fn stop(&self) -> Stop<'_> {
        let reply = &self.blocks.reply;
        let stop_reason = reply.finish_reason.map(|_| match Ending::of(reply) {
            Ending::Length => "max_tokens",
            Ending::ToolCalls => "tool_use",
            Ending::Stop if reply.stop_string.is_some() => "stop_sequence",
            Ending::Stop => "end_turn",
        });
        Stop { stop_reason, stop_sequence: reply.stop_string.as_deref() }
    }
}

impl Responder for MessageResponder {
    fn begin(&mut self, usage: Usage) -> Vec<SseEvent> {
        vec![Event::MessageStart { message: self.message(usage) }.into()]
    }

    fn update(&mut self, _: usize, update: Update, _: Usage) -> Vec<SseEvent> {
        let mut events = Vec::new();
        for change in self.blocks.apply(update) {
            match change {
                BlockChange::Opened(index) => {
                    let content_block = empty_block(&self.blocks.list[index]);
                    events.push(Event::ContentBlockStart { index, content_block }.into());
                }
                BlockChange::Grew(index, text) => {
                    let delta = match self.blocks.list[index].kind {
                        BlockKind::Reasoning => Delta::Thinking { thinking: &text },
                        BlockKind::Text => Delta::Text { text: &text },
                        BlockKind::Call { .. } => Delta::InputJson { partial_json: &text },
                    };
                    events.push(Event::ContentBlockDelta { index, delta }.into());
                }
                BlockChange::Closed(index) => {
                    let block = &self.blocks.list[index];
                    if block.kind == BlockKind::Reasoning {
                        let delta = Delta::Signature { signature: signature(block) };
                        events.push(Event::ContentBlockDelta { index, delta }.into());
                    }
                    events.push(Event::ContentBlockStop { index }.into());
                }
            }
        }
        events
    }

    fn end(&mut self, usage: Usage) -> Vec<SseEvent> {
        vec![Event::MessageDelta { delta: self.stop(), usage: usage.into() }.into(), Event::MessageStop.into()]
    }

    fn fail(&mut self, error: &ApiError) -> Vec<SseEvent> {
        vec![SseEvent { name: Some("error".into()), data: to_json(&error.anthropic()) }]
    }

    fn whole(&mut self, usage: Usage) -> String {
        to_json(&self.message(usage))
    }
}

/// Clients leave reasoning without a signature out of the history. Nothing checks it, so any text will do.
fn signature(block: &Block) -> &str {
    &block.id
}

fn empty_block(block: &Block) -> ContentBlock<'_> {
    match &block.kind {
        BlockKind::Reasoning => ContentBlock::Thinking { thinking: "", signature: "" },
        BlockKind::Text => ContentBlock::Text { text: "" },
        BlockKind::Call { name } => tool_use(block, name, json!({})),
    }
}

fn whole_block(block: &Block) -> ContentBlock<'_> {
    match &block.kind {
        BlockKind::Reasoning => ContentBlock::Thinking { thinking: &block.text, signature: signature(block) },
        BlockKind::Text => ContentBlock::Text { text: &block.text },
        BlockKind::Call { name } => {
            // The input has to be an object, so arguments that broke off are wrapped in one.
            let input = block.text.parse().ok().filter(Value::is_object);
            tool_use(block, name, input.unwrap_or_else(|| json!({"INVALID_JSON": block.text})))
        }
    }
}

fn tool_use<'a>(block: &Block, name: &'a str, input: Value) -> ContentBlock<'a> {
    ContentBlock::ToolUse { id: format!("toolu_{}", block.id), name, input }
}
