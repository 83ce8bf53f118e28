//! Gives tools, calls and their results the form that a template needs. Each step applies only where it has that gap.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use serde_json::Value;

use super::adapt::{TOOL_CALLS, append_paragraph, drop_empty_replies, give_orphan_results_to_user};
use super::probe::{Gaps, TextOfCalls, call_id};
use crate::chat::{Message, Role};

const CALL_ID: &str = "tool_call_id";
/// The result that stands in for one which a client did not send.
const NO_RESULT: &str = "[no result]";

/// Fills in and converts the parts of tools that the template would fail on.
pub fn adapt_tools(tools: &mut [Value], gaps: &Gaps) {
    for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")).filter(|it| it.is_object()) {
        if gaps.undescribed_tools && !function["description"].is_string() {
            function["description"] = "".into();
        }
        let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
        for schema in properties.into_iter().filter(|_| gaps.typed_defaults).flat_map(|it| it.values_mut()) {
            let is_choice = schema.get("enum").is_some() || schema.get("oneOf").is_some();
            if let Some(default) = schema.get_mut("default").filter(|default| is_choice && !default.is_string()) {
                *default = default.to_string().into();
            }
        }
    }
}

/// Sorts the `results` that follow a message by its `calls`, of which there must be some. A result belongs to the call
/// with its id. Without a usable id, it belongs to the call in the same position.
pub fn results_by_call(calls: &[Value], results: impl Iterator<Item = Message>) -> Vec<Vec<Message>> {
    let ids = calls.iter().enumerate().filter_map(|(index, call)| Some((call["id"].as_str()?, index)));
    let index_of_id: HashMap<&str, usize> = ids.collect();
    let ids_are_unique = index_of_id.len() == calls.len();
    let mut sorted = vec![Vec::new(); calls.len()];
    for (position, result) in results.enumerate() {
        let id = result.extra.get(CALL_ID).and_then(Value::as_str).filter(|_| ids_are_unique);
        let index = id.and_then(|id| index_of_id.get(id).copied()).unwrap_or(position.min(calls.len() - 1));
        sorted[index].push(result);
    }
    sorted
}

/// Puts results in the order of their calls, and gives each pair an id of nine letters and digits. Where the template
/// needs a result before the user's next message and there is none, a note takes its place.
pub fn pair_results(mut messages: Vec<Message>, gaps: &Gaps) -> Vec<Message> {
    if !gaps.loose_call_ids && !gaps.unanswered_calls {
        return messages;
    }
    if gaps.empty_assistant {
        drop_empty_replies(&mut messages);
    }
    if gaps.loose_call_ids {
        give_orphan_results_to_user(&mut messages);
    }
    let mut paired = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    let mut ids = HashSet::new();
    while let Some(mut message) = messages.next() {
        let mut results = Vec::new();
        if let Some(Value::Array(calls)) = message.extra.get_mut(TOOL_CALLS)
            && !calls.is_empty()
        {
            let is_unanswered = messages.peek().is_some_and(|next| matches!(next.role, Role::User | Role::System));
            results = results_by_call(calls, std::iter::from_fn(|| messages.next_if(|it| it.role == Role::Tool)));
            for (call, results) in calls.iter_mut().zip(&mut results) {
                let mut id = call["id"].as_str().unwrap_or_default().to_owned();
                if gaps.unanswered_calls && is_unanswered {
                    results.push(Message::tool_result(&id, NO_RESULT));
                }
                if gaps.loose_call_ids {
                    id = fit_id(id, &mut ids);
                    call["id"] = id.as_str().into();
                    for result in results {
                        result.extra.insert(CALL_ID.into(), id.as_str().into());
                    }
                }
            }
        }
        paired.push(message);
        paired.extend(results.into_iter().flatten());
    }
    paired
}

/// Returns `id` if it is well-formed and not `used` yet, and else one that depends only on the calls before it.
fn fit_id(id: String, used: &mut HashSet<String>) -> String {
    let is_well_formed = id.len() == call_id(0).len() && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let mut candidates = is_well_formed.then_some(id).into_iter().chain((used.len()..).map(call_id));
    let id = candidates.find(|id| !used.contains(id)).unwrap_or_default();
    used.insert(id.clone());
    id
}

/// Moves the text of each message with calls to where the template shows it before them.
pub fn place_text_of_calls(messages: Vec<Message>, gaps: &Gaps) -> Vec<Message> {
    let mut placed = Vec::with_capacity(messages.len());
    for mut message in messages {
        let place = if message.extra.contains_key(TOOL_CALLS) { gaps.text_of_calls } else { TextOfCalls::InPlace };
        match place {
            TextOfCalls::InPlace => {}
            TextOfCalls::ReasoningIfAny if message.reasoning.is_none() => {}
            TextOfCalls::OwnMessage if !message.content.trim().is_empty() => {
                let text = Message::new(message.role, take(&mut message.content));
                placed.push(Message { reasoning: message.reasoning.take(), ..text });
            }
            TextOfCalls::Reasoning | TextOfCalls::ReasoningIfAny => {
                append_paragraph(message.reasoning.get_or_insert_default(), take(&mut message.content).trim());
            }
            TextOfCalls::OwnMessage | TextOfCalls::Nowhere => message.content.clear(),
        }
        placed.push(message);
    }
    placed
}
