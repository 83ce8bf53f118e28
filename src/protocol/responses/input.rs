//! The `input` of a responses request: a list of messages, reasoning, calls and their outputs.

use serde::Deserialize;
use serde_json::{Value, json};

use super::ItemStore;
use super::tools::{CUSTOM_ARGUMENT, Tools};
use crate::chat::{Conversation, Message, Role};
use crate::printable::printable;
use crate::protocol::blocks::{append_paragraph, append_reasoning, turn_of};
use crate::protocol::content::{self, Content, OnMedia};
use crate::protocol::json::{Object, StringOr, from_value, inside, parse, required};
use crate::protocol::output_constraints::qualified_name;
use crate::{Error, Result};

/// References are short and items are long, so the bytes that one request may refer to have a limit of their own.
const MAX_REFERENCED_BYTES: usize = 16 << 20;

/// One item. Which fields it has depends on its `type`.
#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
pub struct InputItem {
    #[serde(rename = "type")]
    kind: Option<String>,
    id: Option<String>,
    status: Option<String>,
    role: Option<Role>,
    content: Option<Content>,
    summary: Option<Content>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    #[serde(default)]
    arguments: Value,
    /// The text that a custom tool was called with.
    input: Option<String>,
    output: Option<Value>,
    tools: Option<Value>,
    reasoning: Option<ReasoningUpdate>,
    current_time: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ReasoningUpdate {
    effort: Option<String>,
}

/// What the items of a request add up to.
pub struct History {
    pub conversation: Conversation,
    pub tools: Tools,
    /// The reasoning effort that the latest `configuration_update` item sets.
    pub effort: Option<String>,
}

impl History {
    /// Adds the items of `input`, looking up in `store` those that are only references.
    pub fn add_input(&mut self, input: StringOr<Vec<InputItem>>, store: &ItemStore) -> Result<()> {
        let items = match input {
            StringOr::String(text) => {
                vec![InputItem {
                    role: Some(Role::User),
                    content: Some(StringOr::String(text)),
                    ..InputItem::default()
                }]
            }
            StringOr::Other(items) if items.is_empty() => return Err(Error::invalid_param("input", "is empty")),
            StringOr::Other(items) => items,
        };
        let newest_user = items.iter().rposition(|item| item.role == Some(Role::User));
        // As in vLLM, a last message of the assistant's that is marked as unfinished is the start of the reply.
        let continues = items.last().is_some_and(|last| {
            last.role == Some(Role::Assistant) && matches!(last.status.as_deref(), Some("in_progress" | "incomplete"))
        });
        let mut referenced_bytes = 0;
        for (index, item) in items.into_iter().enumerate() {
            let added =
                item.resolve(store, &mut referenced_bytes).and_then(|item| self.add(item, Some(index) == newest_user));
            added.map_err(inside(format_args!("input[{index}]")))?;
        }
        self.conversation.continue_final_message = continues;
        self.conversation.add_generation_prompt = !continues;
        Ok(())
    }

    fn add(&mut self, item: InputItem, is_newest_user: bool) -> Result<()> {
        let conversation = &mut self.conversation;
        match item.kind.as_deref().unwrap_or("message") {
            "message" => {
                // Some agents show the model a tool's image in a user's message after the result.
                let follows_result = conversation.messages.last().is_some_and(|last| last.role == Role::Tool);
                let on_media = if is_newest_user && !follows_result { OnMedia::Refuse } else { OnMedia::Omit };
                let text = content::text(Some(required(item.content, "content")?), "content", on_media)?;
                append_paragraph(&mut turn_of(conversation, required(item.role, "role")?).content, &text);
            }
            "reasoning" => {
                let full = content::text(item.content, "content", OnMedia::Omit)?;
                let summary = content::text(item.summary, "summary", OnMedia::Omit)?;
                append_reasoning(conversation, if full.is_empty() { &summary } else { &full });
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let id = required(item.call_id, "call_id")?;
                let name = qualified_name(item.namespace.as_deref(), &required(item.name, "name")?);
                let arguments =
                    if kind == "function_call" { item.arguments } else { json!({CUSTOM_ARGUMENT: item.input}) };
                turn_of(conversation, Role::Assistant).add_call(&id, &name, arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let text = content::nested_text(item.output, "output", OnMedia::Omit)?;
                conversation.messages.push(Message::tool_result(&item.call_id.unwrap_or_default(), text));
            }
            "additional_tools" | "tool_search_output" => {
                let tools: Vec<Object> = from_value(required(item.tools, "tools")?, "tools")?;
                self.tools.add(tools, None)?;
            }
            "configuration_update" if item.tools.is_none() => {
                self.effort = item.reasoning.and_then(|update| update.effort).or(self.effort.take());
            }
            "current_time_reminder" => {
                let text = format!("The current time is {}.", required(item.current_time, "current_time")?);
                append_paragraph(&mut turn_of(conversation, Role::System).content, &text);
            }
            // A conversation that began on OpenAI's servers has their hosted tools' calls, and what those found is in
            // the messages that follow.
            "web_search_call"
            | "file_search_call"
            | "tool_search_call"
            | "image_generation_call"
            | "code_interpreter_call"
            | "mcp_list_tools" => {}
            other => {
                return Err(Error::invalid_param("type", format!("is {:?}, which is not supported", printable(other))));
            }
        }
        Ok(())
    }
}

impl InputItem {
    /// The stored item if this is a reference to one, and else this item itself.
    fn resolve(self, store: &ItemStore, referenced_bytes: &mut usize) -> Result<Self> {
        let is_bare_id = self.kind.is_none() && self.role.is_none() && self.id.is_some();
        if self.kind.as_deref() != Some("item_reference") && !is_bare_id {
            return Ok(self);
        }
        let json = store.get(&required(self.id, "id")?).ok_or_else(|| {
            let problem = "names no recent output item; they are kept only in memory. Send the items themselves: with \
                           the Vercel AI SDK, set `providerOptions.openai.store` to false, or use `.chat()`";
            Error::invalid_param("id", problem)
        })?;
        *referenced_bytes += json.len();
        if *referenced_bytes > MAX_REFERENCED_BYTES {
            return Err(Error::invalid_param(
                "id",
                format!("takes the referenced items past {MAX_REFERENCED_BYTES} bytes"),
            ));
        }
        parse(json.as_bytes())
    }
}
