//! Anthropic's `/v1/messages`

use axum::response::sse::Event;
use serde_json::{Value, json};

use super::blocks::{Block, Blocks, Change, Kind, append_paragraph, turn_of};
use super::{Api, Ending, Reader, Update, Usage, new_id, typed_event};
use crate::Result;
use crate::chat::{Conversation, Fields, Message, Role, ToolChoice};
use crate::server::ApiError;

pub struct AnthropicMessage {
    id: String,
    model: String,
    blocks: Blocks,
}

impl Api for AnthropicMessage {
    fn read(reader: &mut Reader) -> Result<Self> {
        reader.settings.max_tokens = Some(reader.fields.require("max_tokens")?);
        Self::read_the_rest(reader)
    }

    fn begin(&mut self, usage: Usage) -> Vec<Event> {
        vec![typed_event(&json!({"type": "message_start", "message": self.whole(usage)}))]
    }

    fn update(&mut self, _: usize, update: Update) -> Vec<Event> {
        let events = self.blocks.apply(update).into_iter().map(|change| match change {
            Change::Opened(index) => {
                let empty = block(&self.blocks.list[index], "");
                json!({"type": "content_block_start", "index": index, "content_block": empty})
            }
            Change::Grew(index, text) => {
                let delta = match self.blocks.list[index].kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Change::Closed(index) => json!({"type": "content_block_stop", "index": index}),
        });
        events.map(|event| typed_event(&event)).collect()
    }

    fn end(&mut self, usage: Usage) -> Vec<Event> {
        let message = self.whole(usage);
        let delta = json!({"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]});
        let last = json!({"type": "message_delta", "delta": delta, "usage": message["usage"]});
        vec![typed_event(&last), typed_event(&json!({"type": "message_stop"}))]
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Event> {
        vec![typed_event(&error.anthropic())]
    }

    fn whole(&mut self, usage: Usage) -> Value {
        let Blocks { list, reply } = &self.blocks;
        let stop_reason = reply.finish_reason.map(|_| match Ending::of(reply) {
            Ending::Length => "max_tokens",
            Ending::Calls => "tool_use",
            Ending::Stop if reply.stop_string.is_some() => "stop_sequence",
            Ending::Stop => "end_turn",
        });
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": list.iter().map(|it| block(it, &it.text)).collect::<Value>(),
            "stop_reason": stop_reason,
            "stop_sequence": reply.stop_string,
            "usage": {
                "input_tokens": usage.prompt_tokens - usage.cached_tokens,
                "cache_read_input_tokens": usage.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage.generated_tokens,
            },
        })
    }
}

impl AnthropicMessage {
    /// A prompt is counted even if it is too long, since agents ask so as to find that out.
    pub fn read_for_counting(reader: &mut Reader) -> Result<Self> {
        reader.fields.take::<usize>("max_tokens")?;
        reader.limits.context = reader.limits.context.saturating_mul(4);
        Self::read_the_rest(reader)
    }

    fn read_the_rest(reader: &mut Reader) -> Result<Self> {
        reader.read_stop("stop_sequences")?;
        let Reader { fields, settings, .. } = reader;
        let mut conversation = conversation(fields)?;
        conversation.tools = fields.objects("tools")?.into_iter().map(tool).collect::<Result<_>>()?;
        let mut choice = fields.object("tool_choice")?;
        settings.parallel_calls = choice.take("disable_parallel_tool_use")? != Some(true);
        settings.tool_choice = match choice.take::<String>("type")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("any") => ToolChoice::Required,
            Some("tool") => ToolChoice::Named(choice.require("name")?),
            Some(_) => return Err(choice.refuse("type", "must be auto, none, any or tool")),
        };
        conversation.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
        let thinks = fields.object("thinking")?.take::<String>("type")?.map(|kind| kind != "disabled");
        conversation.variables.extend(thinks.map(|thinks| ("enable_thinking".into(), thinks.into())));
        let mut output = fields.object("output_config")?;
        conversation.variables.extend(output.take("effort")?.map(|effort| ("reasoning_effort".into(), effort)));
        reader.read_format(output.object("format")?)?;
        reader.order_turn(&conversation, None)?;
        Ok(Self { id: new_id("msg_"), model: reader.model_name.clone(), blocks: Blocks::default() })
    }
}

fn conversation(request: &mut Fields) -> Result<Conversation> {
    let system = Some(request.text("system")?).filter(|text| !text.is_empty());
    let mut conversation = Conversation::new(system.map(|text| Message::new(Role::System, text)).into_iter().collect());
    let messages = request.objects("messages")?;
    if messages.is_empty() {
        return Err(request.refuse("messages", "is missing or empty"));
    }
    for mut message in messages {
        let (role, blocks) = (message.require("role")?, message.parts("content")?);
        if blocks.is_empty() && role != Role::Assistant {
            return Err(message.refuse("content", "is missing or empty"));
        }
        for mut block in blocks {
            match block.require::<String>("type")?.as_str() {
                "text" => {
                    append_paragraph(&mut turn_of(&mut conversation, role).content, &block.require::<String>("text")?)
                }
                "thinking" => turn_of(&mut conversation, role).reasoning = Some(block.require("thinking")?),
                "redacted_thinking" => {}
                "tool_use" => {
                    let (id, name): (String, String) = (block.require("id")?, block.require("name")?);
                    turn_of(&mut conversation, role).add_call(&id, &name, Value::Object(block.require("input")?));
                }
                "tool_result" => {
                    let id: String = block.require("tool_use_id")?;
                    conversation.messages.push(Message::tool_result(&id, block.text("content")?));
                }
                other => return Err(block.refuse("type", &format!("is {other:?}, which is not supported"))),
            }
        }
    }
    if conversation.messages.last().is_some_and(|last| last.role == Role::Assistant) {
        return Err(request.refuse("messages", "ends with the assistant's turn; continuing that is not supported"));
    }
    Ok(conversation)
}

fn tool(mut tool: Fields) -> Result<Value> {
    if tool.take::<String>("type")?.is_some_and(|kind| kind != "custom") {
        return Err(tool.refuse("type", "names a built-in tool; only the client's own are supported"));
    }
    let mut function = json!({
        "name": tool.require::<String>("name")?,
        "description": tool.take::<String>("description")?.unwrap_or_default(),
        "parameters": tool.require::<Value>("input_schema")?,
    });
    if tool.take("strict")? == Some(true) {
        function["strict"] = true.into();
    }
    Ok(json!({"type": "function", "function": function}))
}

fn block(block: &Block, text: &str) -> Value {
    match &block.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call(name) => {
            // The input has to be an object, so arguments that broke off are wrapped in one.
            let broken = || if text.is_empty() { json!({}) } else { json!({"INVALID_JSON": text}) };
            let input = text.parse().ok().filter(Value::is_object).unwrap_or_else(broken);
            json!({"type": "tool_use", "id": format!("toolu_{}", block.id), "name": name, "input": input})
        }
    }
}
