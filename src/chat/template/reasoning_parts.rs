//! Gives earlier reasoning to a template that takes it only as a part of a message's content, as Mistral's do.

use serde_json::{Value, json};

use crate::chat::{ContentPart, Message, Role};

/// Replaces the content of messages by the parts that the client sent. If `converts` is set, reasoning that came in a
/// field of its own becomes a part too.
pub fn show(messages: &mut [Message], converts: bool) {
    for message in messages.iter_mut().filter(|message| matches!(message.role, Role::System | Role::Assistant)) {
        let Some(reasoning) = message.reasoning.as_ref().filter(|reasoning| !reasoning.is_empty()) else { continue };
        let parts = if has_current_parts(message) {
            message.parts.iter().map(as_json).collect()
        } else if converts {
            let parts = [ContentPart::Thinking(reasoning.clone()), ContentPart::Text(message.content.clone())];
            parts.iter().map(as_json).collect()
        } else {
            continue;
        };
        // A further key takes the place of the message's own.
        message.extra.insert("content".into(), parts);
    }
}

/// Whether the message has parts, and its content has not been changed since it was joined from them.
fn has_current_parts(message: &Message) -> bool {
    let texts = message.parts.iter().filter_map(|part| match part {
        ContentPart::Text(text) => Some(text.as_str()),
        ContentPart::Thinking(_) => None,
    });
    !message.parts.is_empty() && Vec::from_iter(texts).join("\n") == message.content
}

fn as_json(part: &ContentPart) -> Value {
    match part {
        ContentPart::Text(text) => json!({"type": "text", "text": text}),
        ContentPart::Thinking(text) => json!({"type": "thinking", "thinking": text}),
    }
}
