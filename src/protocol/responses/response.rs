//! A response, whole or as events.

use std::collections::HashMap;

use serde::Serialize;

use super::output::{ContentPart, ItemBody, OutputItem, Status};
use super::request::EchoedParams;
use super::tools::Declared;
use super::{ItemStore, ResponsesRequest};
use crate::protocol::blocks::{BlockChange, Blocks};
use crate::protocol::responder::{Ending, new_id, to_json, unix_seconds};
use crate::protocol::{ApiError, Responder, SseEvent, Update, Usage};

pub struct ResponseResponder {
    id: String,
    created_at: i64,
    model: String,
    echoed: EchoedParams,
    tools: HashMap<String, Declared>,
    blocks: Blocks,
    /// Finished items go here, unless the request says not to store them.
    store: Option<ItemStore>,
    sent_events: usize,
}

#[derive(Serialize)]
struct Response<'a> {
    id: &'a str,
    object: &'static str,
    created_at: i64,
    model: &'a str,
    status: Status,
    output: Vec<OutputItem<'a>>,
    error: Option<ResponseError<'a>>,
    incomplete_details: Option<IncompleteDetails>,
    usage: Option<ResponseUsage>,
    /// A response cannot be fetched later, or continued by its id.
    store: bool,
    #[serde(flatten)]
    params: &'a EchoedParams,
}

#[derive(Serialize)]
struct ResponseError<'a> {
    code: &'static str,
    message: &'a str,
}

#[derive(Serialize)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Serialize)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputTokensDetails,
    output_tokens: usize,
    output_tokens_details: OutputTokensDetails,
    total_tokens: usize,
}

#[derive(Serialize)]
struct InputTokensDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize)]
struct OutputTokensDetails {
    reasoning_tokens: usize,
}

#[derive(Serialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    name: &'a str,
    sequence_number: usize,
    #[serde(flatten)]
    payload: Payload<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Payload<'a> {
    Response {
        response: Box<Response<'a>>,
    },
    Item {
        output_index: usize,
        item: &'a OutputItem<'a>,
    },
    /// A change inside the one content part of a message or of reasoning.
    InPart {
        item_id: &'a str,
        output_index: usize,
        content_index: usize,
        logprobs: [(); 0],
        #[serde(flatten)]
        change: Change<'a>,
    },
    /// A change of a call's arguments.
    InCall {
        item_id: &'a str,
        output_index: usize,
        name: &'a str,
        #[serde(flatten)]
        change: Change<'a>,
    },
}

/// Each variant serialises as one key with its name.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Change<'a> {
    Part(ContentPart<'a>),
    Delta(&'a str),
    Text(&'a str),
    Arguments(&'a str),
    Input(&'a str),
}

/// Collects events, and numbers them from `first_number`.
struct EventList {
    first_number: usize,
    events: Vec<SseEvent>,
}

impl EventList {
    fn push(&mut self, name: &str, payload: Payload) {
        let name = format!("response.{name}");
        let data = to_json(&Event { name: &name, sequence_number: self.first_number + self.events.len(), payload });
        self.events.push(SseEvent { name: Some(name), data });
    }

    fn push_change(&mut self, name: &str, item: &OutputItem, output_index: usize, change: Change) {
        let item_id = &item.id;
        let payload = match &item.body {
            ItemBody::FunctionCall { call, .. } | ItemBody::CustomToolCall { call, .. } => {
                Payload::InCall { item_id, output_index, name: call.name, change }
            }
            _ => Payload::InPart { item_id, output_index, content_index: 0, logprobs: [], change },
        };
        self.push(name, payload);
    }
}

impl ResponseResponder {
    /// `model` is the name that the response gives.
    pub fn new(request: ResponsesRequest, model: String, store: &ItemStore) -> Self {
        Self {
            id: new_id("resp_"),
            created_at: unix_seconds(),
            model,
            echoed: request.echoed,
            tools: request.declared_tools,
            blocks: Blocks::new(request.hides_reasoning),
            store: request.stores_items.then(|| store.clone()),
            sent_events: 0,
        }
    }

    /// The response before it has any output.
    fn empty_response(&self, status: Status) -> Response<'_> {
        Response {
            id: &self.id,
            object: "response",
            created_at: self.created_at,
            model: &self.model,
            status,
            output: Vec::new(),
            error: None,
            incomplete_details: None,
            usage: None,
            store: false,
            params: &self.echoed,
        }
    }

    fn finished_response(&self, usage: Usage) -> Response<'_> {
        let is_cut_short = Ending::of(&self.blocks.reply) == Ending::Length;
        let usage = ResponseUsage {
            input_tokens: usage.prompt_tokens,
            input_tokens_details: InputTokensDetails {
                cached_tokens: usage.cached_tokens.unwrap_or(0),
                cache_write_tokens: 0,
            },
            output_tokens: usage.generated_tokens,
            output_tokens_details: OutputTokensDetails { reasoning_tokens: self.blocks.reply.reasoning_tokens },
            total_tokens: usage.prompt_tokens + usage.generated_tokens,
        };
        Response {
            output: self.blocks.list.iter().map(|block| OutputItem::closed(block, &self.tools)).collect(),
            incomplete_details: is_cut_short.then_some(IncompleteDetails { reason: "max_output_tokens" }),
            usage: Some(usage),
            ..self.empty_response(if is_cut_short { Status::Incomplete } else { Status::Completed })
        }
    }

    /// Returns the events that `write` adds, numbered on from those that have been sent.
    fn emit(&mut self, write: impl FnOnce(&Self, &mut EventList)) -> Vec<SseEvent> {
        let mut list = EventList { first_number: self.sent_events, events: Vec::new() };
        write(self, &mut list);
        self.sent_events += list.events.len();
        list.events
    }

    fn block_opened(&self, output_index: usize, events: &mut EventList) {
        let block = &self.blocks.list[output_index];
        let item = OutputItem::opened(block, &self.tools);
        events.push("output_item.added", Payload::Item { output_index, item: &item });
        if let Some(part) = ContentPart::of(&block.kind, "") {
            events.push_change("content_part.added", &item, output_index, Change::Part(part));
        }
    }

    fn block_grew(&self, output_index: usize, text: &str, events: &mut EventList) {
        let item = OutputItem::opened(&self.blocks.list[output_index], &self.tools);
        let name = match item.body {
            ItemBody::Reasoning { .. } => "reasoning_text.delta",
            ItemBody::Message { .. } => "output_text.delta",
            ItemBody::FunctionCall { .. } => "function_call_arguments.delta",
            // The model writes a custom tool's input as a JSON string, which is decoded once it is whole.
            ItemBody::CustomToolCall { .. } => return,
        };
        events.push_change(name, &item, output_index, Change::Delta(text));
    }

    fn block_closed(&self, output_index: usize, events: &mut EventList) {
        let block = &self.blocks.list[output_index];
        let item = OutputItem::closed(block, &self.tools);
        let mut push = |name, change| events.push_change(name, &item, output_index, change);
        match &item.body {
            ItemBody::Reasoning { .. } => push("reasoning_text.done", Change::Text(&block.text)),
            ItemBody::Message { .. } => push("output_text.done", Change::Text(&block.text)),
            ItemBody::FunctionCall { arguments, .. } => {
                push("function_call_arguments.done", Change::Arguments(arguments))
            }
            ItemBody::CustomToolCall { input, .. } => {
                push("custom_tool_call_input.delta", Change::Delta(input));
                push("custom_tool_call_input.done", Change::Input(input));
            }
        }
        if let Some(part) = ContentPart::of(&block.kind, &block.text) {
            push("content_part.done", Change::Part(part));
        }
        events.push("output_item.done", Payload::Item { output_index, item: &item });
        if let Some(store) = &self.store {
            store.insert(item.id.clone(), to_json(&item));
        }
    }
}

impl Responder for ResponseResponder {
    fn begin(&mut self, _: Usage) -> Vec<SseEvent> {
        self.emit(|this, events| {
            for name in ["created", "in_progress"] {
                events.push(name, Payload::Response { response: this.empty_response(Status::InProgress).into() });
            }
        })
    }

    fn update(&mut self, _: usize, update: Update, _: Usage) -> Vec<SseEvent> {
        let changes = self.blocks.apply(update);
        self.emit(|this, events| {
            for change in changes {
                match change {
                    BlockChange::Opened(index) => this.block_opened(index, events),
                    BlockChange::Grew(index, text) => this.block_grew(index, &text, events),
                    BlockChange::Closed(index) => this.block_closed(index, events),
                }
            }
        })
    }

    fn end(&mut self, usage: Usage) -> Vec<SseEvent> {
        self.emit(|this, events| {
            let response = this.finished_response(usage);
            let name = if response.status == Status::Completed { "completed" } else { "incomplete" };
            events.push(name, Payload::Response { response: response.into() });
        })
    }

    fn fail(&mut self, error: &ApiError) -> Vec<SseEvent> {
        self.emit(|this, events| {
            let error = Some(ResponseError { code: "server_error", message: &error.message });
            let response = Response { error, ..this.empty_response(Status::Failed) };
            events.push("failed", Payload::Response { response: response.into() });
        })
    }

    fn whole(&mut self, usage: Usage) -> String {
        to_json(&self.finished_response(usage))
    }
}
