//! What a template is given.

use serde_json::{Map, Value, json};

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
    /// Further keys for the template, such as `tool_calls` and `tool_call_id`.
    pub(super) extra: Map<String, Value>,
}

impl Message {
    /// A message that is only text.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), reasoning: None, extra: Map::new() }
    }

    /// The result of the call with this id.
    pub fn tool_result(id: &str, content: impl Into<String>) -> Self {
        Self { extra: Map::from_iter([("tool_call_id".into(), id.into())]), ..Self::new(Role::Tool, content) }
    }

    /// Templates need an object, so other `arguments` count as none.
    pub(crate) fn add_call(&mut self, id: &str, name: &str, arguments: Value) {
        let arguments = if arguments.is_object() { arguments } else { json!({}) };
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        if let Value::Array(calls) = self.extra.entry("tool_calls").or_insert(json!([])) {
            calls.push(call);
        }
    }
}

/// The messages so far, and whatever else the template may read.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Conversation {
    /// The oldest first.
    pub messages: Vec<Message>,
    /// The functions that the model may call, each as in an OpenAI request.
    pub tools: Vec<Value>,
    /// Further template variables, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Whether the prompt ends by opening the assistant's turn.
    pub add_generation_prompt: bool,
}

impl Conversation {
    /// A conversation that the assistant is to answer next.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, tools: Vec::new(), variables: Map::new(), add_generation_prompt: true }
    }
}
