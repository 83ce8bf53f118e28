//! The fallback tool prompt, for a template that knows of no tools.
//!
//! The tools are described in the system message, calls are written in the Hermes format as Qwen writes them, and
//! their results come back as a user's messages.

use serde_json::{Value, json};

use super::CallFormat;
use crate::chat::{Conversation, Message, Role};

/// Rewrites a conversation so that its tools, calls and results are all the text of plain messages.
pub fn with_tools_as_text(conversation: &Conversation) -> Conversation {
    let mut messages: Vec<Message> = conversation.messages.iter().map(as_plain_message).collect();
    if !conversation.tools.is_empty() {
        let instructions = instructions(&conversation.tools);
        match messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.content += &format!("\n\n{instructions}"),
            None => messages.insert(0, Message::new(Role::System, instructions)),
        }
    }
    Conversation { messages, tools: Vec::new(), variables: conversation.variables.clone(), ..*conversation }
}

fn instructions(tools: &[Value]) -> String {
    let tools: Vec<String> = tools.iter().map(Value::to_string).collect();
    let example = in_call_tags(r#"{"name": NAME, "arguments": {...}}"#);
    format!("You can call these functions:\n{}\n\nTo call one, write:\n{example}", tools.join("\n"))
}

fn as_plain_message(message: &Message) -> Message {
    if message.role == Role::Tool {
        return Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
    }
    let mut message = message.clone();
    if let Some(Value::Array(calls)) = message.extra.remove("tool_calls") {
        for call in calls {
            let call = json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]});
            if !message.content.is_empty() {
                message.content.push('\n');
            }
            message.content += &in_call_tags(&call.to_string());
        }
    }
    message
}

fn in_call_tags(json: &str) -> String {
    let CallFormat { open, close, .. } = CallFormat::HERMES;
    format!("{open}\n{json}\n{close}")
}
