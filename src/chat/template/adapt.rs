//! Rearranges a conversation into one that the template accepts and shows in full.
//!
//! Each step applies only where the template has the matching gap, so any other conversation is rendered as it is.
//! Text stays where it stood in the conversation, so that the prompt of one turn remains a prefix of the next.

use serde_json::Value;

use super::adapt_calls::results_by_call;
use super::probe::Gaps;
use crate::chat::{Conversation, Message, Role, calls};

pub const TOOL_CALLS: &str = "tool_calls";

/// Rearranges the messages around the template's `gaps`.
pub fn adapt_messages(mut messages: Vec<Message>, gaps: &Gaps) -> Vec<Message> {
    if gaps.tool_results && messages.iter().any(|message| message.role == Role::Tool) {
        messages = calls::with_tools_as_text(&Conversation::new(messages)).messages;
    }
    if gaps.orphan_results {
        give_orphan_results_to_user(&mut messages);
    }
    if gaps.parallel_calls {
        messages = split_parallel_calls(messages);
    }
    if gaps.empty_assistant {
        drop_empty_replies(&mut messages);
    }
    messages = merge_messages(place_system_messages(messages, gaps), gaps);
    let first_turn = messages.iter().position(|message| message.role != Role::System);
    if let Some(index) = first_turn.filter(|index| gaps.leading_assistant && messages[*index].role == Role::Assistant) {
        messages.insert(index, Message::new(Role::User, ""));
    }
    if gaps.no_user && messages.iter().all(|message| message.role != Role::User) {
        messages.insert(first_turn.unwrap_or(messages.len()), Message::new(Role::User, ""));
    }
    messages
}

/// Moves the variable `documents` to the end of the system message.
pub fn show_documents_in_system_message(conversation: &mut Conversation) {
    let documents = match conversation.variables.shift_remove("documents") {
        None | Some(Value::Null) => return,
        Some(Value::Array(documents)) if documents.is_empty() => return,
        Some(Value::Array(documents)) => documents,
        Some(document) => vec![document],
    };
    let as_text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut text = String::from("Use these documents when you answer.");
    for (index, document) in documents.iter().enumerate() {
        text += &format!("\n\nDocument {}", index + 1);
        match document.as_object() {
            Some(fields) => text.extend(fields.iter().map(|(key, value)| format!("\n{key}: {}", as_text(value)))),
            None => text += &format!("\n{}", as_text(document)),
        }
    }
    match conversation.messages.first_mut().filter(|first| first.role == Role::System) {
        Some(system) => append_paragraph(&mut system.content, &text),
        None => conversation.messages.insert(0, Message::new(Role::System, text)),
    }
}

pub fn drop_empty_replies(messages: &mut Vec<Message>) {
    let is_empty = |message: &Message| message.content.is_empty() && !message.extra.contains_key(TOOL_CALLS);
    messages.retain(|message| message.role != Role::Assistant || !is_empty(message));
}

/// Turns each tool result that follows no call into a user's message.
pub fn give_orphan_results_to_user(messages: &mut [Message]) {
    let mut follows_call = false;
    for message in messages {
        if message.role != Role::Tool {
            follows_call = message.extra.contains_key(TOOL_CALLS);
        } else if !follows_call {
            *message = calls::with_tools_as_text(&Conversation::new(vec![message.clone()])).messages.remove(0);
        }
    }
}

/// Gives each call a message of its own, followed by its result.
fn split_parallel_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut split = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = match message.extra.get_mut(TOOL_CALLS) {
            Some(Value::Array(calls)) if calls.len() > 1 => std::mem::take(calls),
            _ => {
                split.push(message);
                continue;
            }
        };
        let results = results_by_call(&calls, std::iter::from_fn(|| messages.next_if(|it| it.role == Role::Tool)));
        // The text and the reasoning stay with the first call.
        let mut first = Some(message);
        for (call, results) in calls.into_iter().zip(results) {
            let mut message = first.take().unwrap_or_else(|| Message::new(Role::Assistant, ""));
            message.extra.insert(TOOL_CALLS.into(), vec![call].into());
            split.push(message);
            split.extend(results);
        }
    }
    split
}

/// Joins the opening system messages into one, and makes any that the template cannot show part of the user's turn.
/// Moving a later one to the top instead would change the start of the prompt, and so lose the whole prefix cache.
fn place_system_messages(messages: Vec<Message>, gaps: &Gaps) -> Vec<Message> {
    let opening_count = messages.iter().take_while(|message| message.role == Role::System).count();
    let mut placed: Vec<Message> = Vec::with_capacity(messages.len());
    // Whether the last placed message is made of system text, so that the user's next message belongs to it.
    let mut awaits_user = false;
    for (index, mut message) in messages.into_iter().enumerate() {
        let is_opening = index < opening_count;
        let becomes_user = message.role == Role::System && if is_opening { gaps.system } else { gaps.later_system };
        let joins_last = match placed.last() {
            Some(last) if becomes_user => last.role == Role::User,
            Some(_) if is_opening => gaps.second_system,
            Some(_) => awaits_user && message.role == Role::User,
            None => false,
        };
        if becomes_user {
            message.role = Role::User;
        }
        awaits_user = becomes_user && (awaits_user || !joins_last);
        match placed.last_mut() {
            Some(last) if joins_last => merge(last, message),
            _ => placed.push(message),
        }
    }
    placed
}

/// Merges the neighbours that a template which insists on alternating roles would refuse.
fn merge_messages(messages: Vec<Message>, gaps: &Gaps) -> Vec<Message> {
    let may_not_follow = |last: &Message, message: &Message| match (last.role, message.role) {
        (Role::User, Role::User) => gaps.consecutive_users,
        (Role::Tool, Role::User) => gaps.user_after_result,
        (Role::Assistant, Role::Assistant) => gaps.consecutive_assistants && !last.extra.contains_key(TOOL_CALLS),
        _ => false,
    };
    let mut merged: Vec<Message> = Vec::with_capacity(messages.len());
    for message in messages {
        match merged.last_mut() {
            Some(last) if may_not_follow(last, &message) => merge(last, message),
            _ => merged.push(message),
        }
    }
    merged
}

fn merge(message: &mut Message, next: Message) {
    append_paragraph(&mut message.content, &next.content);
    if let Some(reasoning) = &next.reasoning {
        append_paragraph(message.reasoning.get_or_insert_default(), reasoning);
    }
    for (key, value) in next.extra {
        message.extra.entry(key).or_insert(value);
    }
}

pub fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        *text += "\n\n";
    }
    *text += paragraph;
}
