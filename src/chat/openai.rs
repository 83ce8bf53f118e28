//! From the body of an OpenAI chat request to the shapes that templates expect.

use serde_json::{Map, Value};

use super::{Conversation, Fields, Message, Role};
use crate::Result;

impl Conversation {
    /// The conversation in the body of a `/v1/chat/completions` request. Its sampling settings are not read.
    ///
    /// Text parts are joined by newlines, null content becomes empty, and the `arguments` of earlier tool calls are
    /// parsed. `chat_template_kwargs`, `documents` and `reasoning_effort` become template variables.
    pub fn from_openai(request: &Value) -> Result<Self> {
        Self::take_from(&mut Fields::of_request(request.clone())?)
    }

    pub(crate) fn take_from(request: &mut Fields) -> Result<Self> {
        if !request.entries.contains_key("messages") {
            return Err(request.refuse("messages", "is missing"));
        }
        let mut conversation = Self::new(request.objects("messages")?.into_iter().map(message).collect::<Result<_>>()?);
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
    let content = fields.text("content")?;
    let reasoning = fields.take("reasoning_content")?.or(fields.take("reasoning")?);
    let calls = fields.objects("tool_calls")?.into_iter().map(tool_call).collect::<Result<Vec<_>>>()?;

    // Templates ask whether a key is there, and clients send null or an empty list for one that is not.
    let mut extra = fields.entries;
    extra.retain(|_, value| !value.is_null());
    if !calls.is_empty() {
        extra.insert("tool_calls".into(), calls.into());
    }
    Ok(Message { role, content, reasoning, extra })
}

fn tool_call(mut call: Fields) -> Result<Value> {
    let mut function = call.object("function")?;
    let name: String = function.require("name")?;
    let arguments = function.arguments()?;
    call.entries.insert("function".into(), serde_json::json!({ "name": name, "arguments": arguments }));
    Ok(call.entries.into())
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
