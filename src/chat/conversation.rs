//! The messages and variables that a chat template is given.

use serde_json::{Map, Value, json};

/// The key under which a call keeps arguments that are not a JSON object.
const INVALID_ARGUMENTS_KEY: &str = "INVALID_JSON";

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions. OpenAI also calls this `developer`.
    #[serde(alias = "developer")]
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// The result of a tool call.
    Tool,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Its text.
    pub content: String,
    /// What the assistant thought before it answered. The template decides whether the model sees it again.
    pub reasoning: Option<String>,
    /// Further keys for the template, such as `tool_calls`, `tool_call_id` and `name`.
    pub(crate) extra: Map<String, Value>,
    /// The parts that `content` and `reasoning` were joined from, if the client sent reasoning as a part.
    pub(crate) parts: Vec<ContentPart>,
}

/// One part of a message's content, for the templates that take reasoning only in this form.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ContentPart {
    Text(String),
    Thinking(String),
}

impl Message {
    /// A message that is only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, extra: Map::new(), parts: Vec::new() }
    }

    /// The result of the call with this id.
    pub fn tool_result(id: &str, content: impl Into<String>) -> Self {
        Self { extra: Map::from_iter([("tool_call_id".into(), id.into())]), ..Self::new(Role::Tool, content) }
    }

    /// Appends a tool call. `arguments` is a JSON object, or a string that holds the text which the model wrote.
    ///
    /// Templates need an object. Arguments that are none, such as those of a call that was cut short, are kept as
    /// `{"INVALID_JSON": TEXT}`, so that the model sees its own mistake.
    pub(crate) fn add_call(&mut self, id: &str, name: &str, arguments: Value) {
        let function = json!({"name": name, "arguments": arguments_as_object(arguments)});
        let call = json!({"id": id, "type": "function", "function": function});
        if let Value::Array(calls) = self.extra.entry("tool_calls").or_insert(json!([])) {
            calls.push(call);
        }
    }
}

fn arguments_as_object(arguments: Value) -> Value {
    let text = match arguments {
        Value::Object(_) => return arguments,
        Value::Null => return json!({}),
        Value::String(text) => text,
        other => other.to_string(),
    };
    match text.parse::<Value>() {
        Ok(parsed) if parsed.is_object() => parsed,
        _ if text.trim().is_empty() => json!({}),
        _ => json!({ INVALID_ARGUMENTS_KEY: text }),
    }
}

/// The messages so far, and whatever else the template may read.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// The messages, oldest first.
    pub messages: Vec<Message>,
    /// The functions that the model may call, each as in an OpenAI request.
    pub tools: Vec<Value>,
    /// Further template variables, such as `documents` or `reasoning_effort`.
    pub variables: Map<String, Value>,
    /// Whether the prompt ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
    /// Whether the prompt ends inside the last message, so that the model continues it. This overrides
    /// `add_generation_prompt`.
    pub continue_final_message: bool,
    /// Turns the model's reasoning on or off, by whichever switch the template has. `None` leaves the template's
    /// default. A switch that is set in `variables` takes precedence.
    pub thinking: Option<bool>,
}

impl Conversation {
    /// A conversation that the assistant is to answer next.
    pub fn new(messages: Vec<Message>) -> Self {
        Self {
            messages,
            tools: Vec::new(),
            variables: Map::new(),
            add_generation_prompt: true,
            continue_final_message: false,
            thinking: None,
        }
    }
}
