//! `/v1/responses`, without stored state.

use axum::response::sse::Event;
use serde_json::{Value, json};

use super::blocks::{Block, Blocks, Change, Kind, append_paragraph, turn_of};
use super::{Api, Ending, Reader, Update, Usage, new_id, now, typed_event};
use crate::Result;
use crate::chat::{Conversation, Fields, Message, Role};
use crate::server::ApiError;

pub struct ResponseObject {
    /// With the keys that are known from the start.
    object: Value,
    blocks: Blocks,
    sent_events: usize,
}

impl Api for ResponseObject {
    fn read(reader: &mut Reader) -> Result<Self> {
        let (fields, sampling) = (&mut reader.fields, &reader.settings.sampling);
        let mut object = json!({
            "id": new_id("resp_"), "object": "response", "created_at": now(), "model": reader.model_name,
            "status": "in_progress", "output": [], "error": null, "incomplete_details": null, "usage": null,
            "temperature": sampling.temperature, "top_p": sampling.top_p, "store": false, "instructions": null,
            "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
        });
        for key in ["instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"] {
            if let Some(given) = fields.entries.get(key).filter(|it| !it.is_null()) {
                object[key] = given.clone();
            }
        }
        let mut conversation = conversation(fields)?;
        conversation.tools = fields.objects("tools")?.into_iter().map(tool).collect::<Result<_>>()?;
        conversation.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
        let effort = fields.object("reasoning")?.take("effort")?;
        conversation.variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort)));
        if fields.take::<Vec<String>>("include")?.iter().flatten().any(|it| it.ends_with("logprobs")) {
            return Err(fields.refuse("include", "asks for log-probabilities, which only the completions APIs give"));
        }
        reader.settings.max_tokens = fields.take("max_output_tokens")?;
        let format = fields.object("text")?.object("format")?;
        reader.read_format(format)?;
        reader.read_tool_choice()?;
        reader.order_turn(&conversation, None)?;
        Ok(Self { object, blocks: Blocks::default(), sent_events: 0 })
    }

    fn begin(&mut self, _: Usage) -> Vec<Event> {
        ["created", "in_progress"].map(|name| self.event(name, json!({"response": self.object}))).into()
    }

    fn update(&mut self, _: usize, update: Update) -> Vec<Event> {
        let changes = self.blocks.apply(update);
        let events: Vec<_> = changes.iter().flat_map(|change| events_of(change, &self.blocks.list)).collect();
        events.into_iter().map(|(name, data)| self.event(&name, data)).collect()
    }

    fn end(&mut self, usage: Usage) -> Vec<Event> {
        let response = self.whole(usage);
        vec![self.event(response["status"].as_str().unwrap_or_default(), json!({"response": response}))]
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        self.object["status"] = "failed".into();
        self.object["error"] = json!({"code": "server_error", "message": error.message});
        vec![self.event("failed", json!({"response": self.object}))]
    }

    fn whole(&mut self, Usage { prompt_tokens, cached_tokens, generated_tokens }: Usage) -> Value {
        let (mut object, is_cut) = (self.object.clone(), Ending::of(&self.blocks.reply) == Ending::Length);
        let mut output: Vec<Value> = self.blocks.list.iter().map(|block| item(block, true)).collect();
        object["status"] = if is_cut { "incomplete" } else { "completed" }.into();
        if let Some(last) = output.last_mut() {
            last["status"] = object["status"].clone();
        }
        object["output"] = output.into();
        object["incomplete_details"] = is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
        object["usage"] = json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens},
            "output_tokens": generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.blocks.reply.reasoning_tokens},
            "total_tokens": prompt_tokens + generated_tokens,
        });
        object
    }
}

impl ResponseObject {
    fn event(&mut self, name: &str, mut data: Value) -> Event {
        (data["type"], data["sequence_number"]) = (format!("response.{name}").into(), self.sent_events.into());
        self.sent_events += 1;
        typed_event(&data)
    }
}

fn conversation(request: &mut Fields) -> Result<Conversation> {
    let system = request.take::<String>("instructions")?.map(|text| Message::new(Role::System, text));
    let mut conversation = Conversation::new(system.into_iter().collect());
    match request.entries.get_mut("input") {
        Some(text @ Value::String(_)) => *text = json!([{"role": "user", "content": text.take()}]),
        Some(Value::Array(items)) if !items.is_empty() => {}
        _ => return Err(request.refuse("input", "must be a string or a list of items")),
    }
    for mut item in request.objects("input")? {
        match item.take::<String>("type")?.as_deref() {
            None | Some("message") if !item.entries.contains_key("content") => {
                return Err(item.refuse("content", "is missing"));
            }
            None | Some("message") => {
                append_paragraph(
                    &mut turn_of(&mut conversation, item.require("role")?).content,
                    &item.text("content")?,
                );
            }
            Some("reasoning") => {
                let texts = [item.text("content")?, item.text("summary")?];
                turn_of(&mut conversation, Role::Assistant).reasoning = texts.into_iter().find(|it| !it.is_empty());
            }
            Some("function_call") => {
                let (id, name): (String, String) = (item.require("call_id")?, item.require("name")?);
                turn_of(&mut conversation, Role::Assistant).add_call(&id, &name, item.arguments()?);
            }
            Some("function_call_output") => {
                let id: String = item.require("call_id")?;
                conversation.messages.push(Message::tool_result(&id, item.text("output")?));
            }
            Some(other) => return Err(item.refuse("type", &format!("is {other:?}, which is not supported"))),
        }
    }
    Ok(conversation)
}

fn tool(mut tool: Fields) -> Result<Value> {
    match tool.require::<String>("type")?.as_str() {
        "function" => Ok(json!({"type": "function", "function": tool.entries})),
        other => Err(tool.refuse("type", &format!("is {other:?}; only functions are supported"))),
    }
}

/// Each event's name and data.
fn events_of(change: &Change, blocks: &[Block]) -> Vec<(String, Value)> {
    let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = *change;
    let block = &blocks[index];
    let (stream, key) = match block.kind {
        Kind::Reasoning => ("reasoning_text", "text"),
        Kind::Text => ("output_text", "text"),
        Kind::Call(_) => ("function_call_arguments", "arguments"),
    };
    let inside = |name: String, key: &str, value: Value| {
        let mut data = json!({"item_id": item_id(block), "output_index": index, key: value});
        match &block.kind {
            Kind::Call(name) => data["name"] = name.as_str().into(),
            _ => (data["content_index"], data["logprobs"]) = (0.into(), json!([])),
        }
        (name, data)
    };
    let of_item = |name: &str, is_done| (name.into(), json!({"output_index": index, "item": item(block, is_done)}));
    let of_part = |name: &str, text| part(block, text).map(|part| inside(name.into(), "part", part));
    let events = match change {
        Change::Opened(_) => vec![Some(of_item("output_item.added", false)), of_part("content_part.added", "")],
        Change::Grew(_, text) => vec![Some(inside(format!("{stream}.delta"), "delta", text.as_str().into()))],
        Change::Closed(_) => vec![
            Some(inside(format!("{stream}.done"), key, block.text.as_str().into())),
            of_part("content_part.done", &block.text),
            Some(of_item("output_item.done", true)),
        ],
    };
    events.into_iter().flatten().collect()
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call(_) => "fc",
    };
    format!("{prefix}_{}", block.id)
}

/// Until it is done, it has no content.
fn item(block: &Block, is_done: bool) -> Value {
    let content = Vec::from_iter(is_done.then(|| part(block, &block.text)).flatten());
    let mut item = match &block.kind {
        Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
        Kind::Text => json!({"type": "message", "role": "assistant", "content": content}),
        Kind::Call(name) => {
            let arguments = if is_done { block.text.as_str() } else { "" };
            let call_id = format!("call_{}", block.id);
            json!({"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments})
        }
    };
    (item["id"], item["status"]) = (item_id(block).into(), if is_done { "completed" } else { "in_progress" }.into());
    item
}

fn part(block: &Block, text: &str) -> Option<Value> {
    match block.kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call(_) => None,
    }
}
