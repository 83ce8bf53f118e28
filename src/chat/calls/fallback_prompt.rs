//! Tools for a template that knows of none: they are described in the system message, and called as Qwen calls them.

use serde_json::{Value, json};

use super::CallFormat;
use crate::chat::{Conversation, Message, Role};

/// The same conversation in plain messages.
pub fn with_tools_as_text(conversation: &Conversation) -> Conversation {
    let CallFormat { open, close, .. } = CallFormat::HERMES;
    let mut messages: Vec<Message> = conversation.messages.iter().map(as_text).collect();
    if !conversation.tools.is_empty() {
        let tools: Vec<String> = conversation.tools.iter().map(Value::to_string).collect();
        let (tools, call) = (tools.join("\n"), r#"{"name": NAME, "arguments": {...}}"#);
        let guide = format!("You can call these functions:\n{tools}\n\nTo call one, write:\n{open}\n{call}\n{close}");
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.content += &format!("\n\n{guide}"),
            None => messages.insert(0, Message::new(Role::System, guide)),
        }
    }
    Conversation { messages, tools: Vec::new(), variables: conversation.variables.clone(), ..*conversation }
}

fn as_text(message: &Message) -> Message {
    let CallFormat { open, close, .. } = CallFormat::HERMES;
    if message.role == Role::Tool {
        return Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
    }
    let mut message = message.clone();
    for call in message.extra.remove("tool_calls").iter().filter_map(Value::as_array).flatten() {
        let call = json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]});
        let gap = if message.content.is_empty() { "" } else { "\n" };
        message.content += &format!("{gap}{open}\n{call}\n{close}");
    }
    message
}
