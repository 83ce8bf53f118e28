//! From the body of an OpenAI chat request to the shapes that templates expect.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Conversation, Message, Role};
use crate::weights::printable;
use crate::{Error, Result};

impl Conversation {
    /// The conversation in the body of a `/v1/chat/completions` request. Its sampling settings are not read.
    ///
    /// Text parts are joined by newlines, null content becomes empty, and the `arguments` of earlier tool calls are
    /// parsed. `chat_template_kwargs`, `documents` and `reasoning_effort` become template variables.
    pub fn from_openai(request: &Value) -> Result<Self> {
        let mut request = Fields::of(request.clone(), String::new())?;
        let messages = request.require::<Vec<Value>>("messages")?.into_iter().enumerate();
        let messages = messages.map(|(index, value)| message(Fields::of(value, format!("messages[{index}]"))?));
        let mut conversation = Self::new(messages.collect::<Result<_>>()?);

        let tools = request.take::<Vec<Map<String, Value>>>("tools")?.unwrap_or_default();
        conversation.tools = tools.into_iter().map(Value::Object).collect();
        conversation.add_generation_prompt = request.take("add_generation_prompt")?.unwrap_or(true);
        conversation.variables = request.take("chat_template_kwargs")?.unwrap_or_default();
        for key in ["documents", "reasoning_effort"] {
            if let Some(value) = request.take(key)? {
                conversation.variables.entry(key).or_insert(value);
            }
        }
        if request.take("continue_final_message")? == Some(true) {
            return Err(request.refuse("continue_final_message", "is not supported"));
        }
        Ok(conversation)
    }
}

fn message(mut fields: Fields) -> Result<Message> {
    let role: Role = fields.require("role")?;
    // Only a message that calls tools may go without, so elsewhere the key is probably misspelt.
    if role != Role::Assistant && !fields.entries.contains_key("content") {
        return Err(fields.refuse("content", "is missing"));
    }
    let content = content(&mut fields)?;
    let reasoning = fields.take("reasoning_content")?.or(fields.take("reasoning")?);
    let calls = fields.take::<Vec<Value>>("tool_calls")?.unwrap_or_default().into_iter().enumerate();
    let calls = calls.map(|(index, call)| tool_call(Fields::of(call, fields.path(&format!("tool_calls[{index}]")))?));
    let calls = calls.collect::<Result<Vec<_>>>()?;

    // Templates ask whether a key is there, and clients send null or an empty list for one that is not.
    let mut extra = fields.entries;
    extra.retain(|_, value| !value.is_null());
    if !calls.is_empty() {
        extra.insert("tool_calls".into(), calls.into());
    }
    Ok(Message { role, content, reasoning, extra })
}

fn content(message: &mut Fields) -> Result<String> {
    let parts = match message.take("content")? {
        None => return Ok(String::new()),
        Some(Value::String(text)) => return Ok(text),
        Some(Value::Array(parts)) => parts,
        Some(_) => return Err(message.refuse("content", "must be a string or a list of text parts")),
    };
    let texts = parts.into_iter().enumerate().map(|(index, part)| {
        let mut part = Fields::of(part, message.path(&format!("content[{index}]")))?;
        match part.require::<String>("type")?.as_str() {
            "text" => part.require::<String>("text"),
            "refusal" => part.require("refusal"),
            other => Err(part.refuse("type", &format!("is {other:?}; only text is supported"))),
        }
    });
    Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
}

fn tool_call(mut call: Fields) -> Result<Value> {
    let mut function = Fields::of(call.require("function")?, call.path("function"))?;
    let name: String = function.require("name")?;
    let arguments = match function.take("arguments")? {
        Some(Value::String(json)) if json.trim().is_empty() => Ok(Map::new()),
        Some(Value::String(json)) => serde_json::from_str(&json),
        Some(parsed) => serde_json::from_value(parsed),
        None => Ok(Map::new()),
    };
    let arguments =
        arguments.map_err(|cause| function.refuse("arguments", &format!("must hold a JSON object: {cause}")))?;
    call.entries.insert("function".into(), serde_json::json!({ "name": name, "arguments": arguments }));
    Ok(call.entries.into())
}

/// An object in the request that knows where it is, so that errors can say.
struct Fields {
    /// Such as `messages[2]`; empty for the request itself.
    place: String,
    entries: Map<String, Value>,
}

impl Fields {
    fn of(value: Value, place: String) -> Result<Self> {
        match value {
            Value::Object(entries) => Ok(Self { place, entries }),
            _ if place.is_empty() => Err(Error::Request("the request must be a JSON object with `messages`".into())),
            _ => Err(Error::Request(format!("the request's `{place}` must be an object"))),
        }
    }

    /// Removes `key`, and gives its value unless that is null.
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.entries.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| self.refuse(key, &format!("is not understood: {cause}")))
    }

    fn require<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    fn path(&self, key: &str) -> String {
        if self.place.is_empty() { key.into() } else { format!("{}.{key}", self.place) }
    }

    fn refuse(&self, key: &str, problem: &str) -> Error {
        Error::Request(format!("the request's `{}` {}", self.path(key), printable(problem)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn normalises_what_clients_send() {
        let call = json!({"id": "c", "function": {"name": "f", "arguments": "{\"z\": 1, \"a\": [true]}"}});
        let conversation = Conversation::from_openai(&json!({
            "messages": [
                {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
                {"role": "assistant", "content": null, "reasoning": "r", "tool_calls": [call]},
                {"role": "assistant", "content": "c", "tool_calls": [], "refusal": null},
            ],
            "reasoning_effort": "high",
            "chat_template_kwargs": {"enable_thinking": false},
        }))
        .unwrap();
        let [system, calling, plain] = &conversation.messages[..] else { panic!("expected three messages") };
        assert_eq!(*system, Message::new(Role::System, "a\nb"));
        assert_eq!((&*calling.content, calling.reasoning.as_deref()), ("", Some("r")));
        assert_eq!(calling.extra["tool_calls"][0]["function"]["arguments"].to_string(), r#"{"z":1,"a":[true]}"#);
        assert_eq!(*plain, Message::new(Role::Assistant, "c"));
        assert_eq!(Value::from(conversation.variables), json!({"enable_thinking": false, "reasoning_effort": "high"}));
    }

    #[test]
    fn errors_name_the_place() {
        let with = |message: Value| json!({ "messages": [message] });
        let cases = [
            (json!([]), "must be a JSON object"),
            (json!({"prompt": "a"}), "`messages` is missing"),
            (with(json!("a")), "`messages[0]` must be an object"),
            (with(json!({"role": "User"})), "`messages[0].role` is not understood"),
            (with(json!({"role": "user", "text": "a"})), "`messages[0].content` is missing"),
            (with(json!({"role": "user", "content": 1})), "`messages[0].content` must be a string"),
            (with(json!({"role": "user", "content": [{"type": "image_url"}]})), "only text is supported"),
            (
                with(json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]})),
                "`messages[0].tool_calls[0].function.arguments` must hold a JSON object",
            ),
            (json!({"messages": [], "continue_final_message": true}), "is not supported"),
        ];
        for (request, expected) in cases {
            let message = Conversation::from_openai(&request).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
