//! Rewrites Ollama's messages as OpenAI's.

use std::collections::VecDeque;

use serde_json::Value;

use crate::protocol::json::Object;

/// A result is matched by its tool's name among so many of the oldest calls that have none yet.
const MATCHED_CALLS: usize = 64;

/// Gives each message the keys that OpenAI's would have. Whatever has a wrong type is left for their parser to refuse.
///
/// Ollama's clients may give calls no ids, and name the tool in a result instead. Some templates need the ids.
pub fn rewrite(messages: &mut [Object]) {
    // These are the id and the name of each call that has had no result yet.
    let mut open_calls: VecDeque<(Value, Value)> = VecDeque::new();
    let mut call_count = 0;
    for message in messages {
        message.retain(|key, value| !(value.is_null() || (key != "content" && *value == "")));
        message.entry("content").or_insert("".into());
        for (key, new_key) in [("thinking", "reasoning_content"), ("tool_name", "name")] {
            if let Some(value) = message.shift_remove(key) {
                message.insert(new_key.into(), value);
            }
        }
        if let Some(Value::String(role)) = message.get_mut("role") {
            role.make_ascii_lowercase();
        }
        if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            open_calls.clear();
            for call in calls.iter_mut().filter_map(Value::as_object_mut) {
                let name = call.get("function").map(|function| function["name"].clone()).unwrap_or_default();
                let id = call.entry("id").or_insert_with(|| format!("call_{call_count}").into());
                open_calls.push_back((id.clone(), name));
                call_count += 1;
            }
        }
        if message.get("role").is_some_and(|role| role == "tool") {
            let is_answered = |(id, name): &(Value, Value)| match message.get("tool_call_id") {
                Some(given) => given == id,
                None => message.get("name") == Some(name),
            };
            let place = open_calls.iter().take(MATCHED_CALLS).position(is_answered).unwrap_or(0);
            if let Some((id, _)) = open_calls.remove(place) {
                message.entry("tool_call_id").or_insert(id);
            }
        }
    }
}

/// Whether the last message is the start of the assistant's answer, which Ollama has the model continue.
pub fn ends_with_prefill(messages: &[Object]) -> bool {
    messages.last().is_some_and(|last| {
        let has_calls = last.get("tool_calls").and_then(Value::as_array).is_some_and(|calls| !calls.is_empty());
        let has_text = last.get("content").is_some_and(|content| content != "");
        last.get("role").is_some_and(|role| role == "assistant") && has_text && !has_calls
    })
}
