//! The conversation in an OpenAI chat request.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::content::{self, Content, OnMedia, Part};
use super::json::{Object, StringOr, deserialize, inside, required};
use super::reasoning::Reasoning;
use crate::chat::{ContentPart, Conversation, Message, Role};
use crate::{Error, Result};

/// The keys of a chat request that make its prompt.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct ConversationParams {
    messages: Option<Vec<ChatMessage>>,
    /// Templates print tools as they are, so they are not taken apart.
    tools: Option<Vec<Object>>,
    documents: Option<Value>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ChatMessage {
    role: Option<Role>,
    /// The outer `None` is a missing key, and the inner one is null.
    #[serde(default, deserialize_with = "present")]
    content: Option<Option<Content>>,
    reasoning_content: Option<String>,
    reasoning: Option<String>,
    tool_calls: Option<Vec<ChatToolCall>>,
    /// Ollama's clients send images beside the content.
    images: Option<Vec<IgnoredAny>>,
    /// With these two, DeepSeek's and Moonshot's APIs ask for the message to be continued.
    prefix: Option<bool>,
    partial: Option<bool>,
    /// The template gets any other key, such as `name` and `tool_call_id`.
    #[serde(flatten)]
    extra: Object,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct ChatToolCall {
    id: Option<String>,
    function: Option<FunctionCall>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct FunctionCall {
    name: Option<String>,
    #[serde(default)]
    arguments: Value,
}

fn present<'de, D: serde::Deserializer<'de>>(source: D) -> Result<Option<Option<Content>>, D::Error> {
    Option::deserialize(source).map(Some)
}

impl Conversation {
    /// The conversation in the body of a `/v1/chat/completions` request. Its sampling settings are not read.
    ///
    /// Text parts are joined by newlines, null content becomes empty, and the `arguments` of earlier tool calls are
    /// parsed. `chat_template_kwargs`, `documents` and `reasoning_effort` become template variables.
    pub fn from_openai(request: &Value) -> Result<Self> {
        let (conversation, ..) = deserialize::<ConversationParams>(request)?.read()?;
        Ok(conversation)
    }
}

impl ConversationParams {
    /// Returns the conversation, what the request says about reasoning, and the keys that are still to be read.
    pub fn read(self) -> Result<(Conversation, Reasoning, Object)> {
        let messages = required(self.messages, "messages")?;
        let is_marked = messages.last().is_some_and(|last| last.prefix == Some(true) || last.partial == Some(true));
        let continues = self.continue_final_message.unwrap_or(is_marked);
        if continues && self.add_generation_prompt == Some(true) {
            return Err(Error::invalid_param("continue_final_message", "contradicts `add_generation_prompt`"));
        }

        // Some agents show the model a tool's image in a user's message after the result.
        let newest_user = messages.iter().rposition(|message| message.role == Some(Role::User));
        let mut conversation = Conversation::new(Vec::with_capacity(messages.len()));
        for (index, message) in messages.into_iter().enumerate() {
            let follows_result = conversation.messages.last().is_some_and(|last| last.role == Role::Tool);
            let is_new = Some(index) == newest_user && !follows_result;
            let on_media = if is_new || message.role == Some(Role::System) { OnMedia::Refuse } else { OnMedia::Omit };
            conversation.messages.push(message.read(on_media).map_err(inside(format_args!("messages[{index}]")))?);
        }
        conversation.tools = self.tools.into_iter().flatten().map(Value::Object).collect();
        conversation.continue_final_message = continues;
        conversation.add_generation_prompt = self.add_generation_prompt.unwrap_or(!continues);

        let (reasoning, rest) = Reasoning::read(self.rest)?;
        reasoning.apply_to(&mut conversation);
        if let Some(documents) = self.documents {
            conversation.variables.entry("documents").or_insert(documents);
        }
        Ok((conversation, reasoning, rest))
    }
}

impl ChatMessage {
    fn read(self, on_media: OnMedia) -> Result<Message> {
        let role = required(self.role, "role")?;
        // Only the assistant may go without content, so elsewhere the key is probably misspelt.
        let mut content =
            if role == Role::Assistant { self.content.flatten() } else { required(self.content, "content")? };
        let mut reasoning = self.reasoning_content.or(self.reasoning);
        let mut kept_parts = Vec::new();
        // Mistral's clients, and gateways that translate from Anthropic's API, have the reasoning among the parts.
        if let Some(StringOr::Other(parts)) = &mut content
            && parts.iter().any(is_reasoning)
        {
            kept_parts = parts.iter().filter_map(as_content_part).collect();
            for part in parts.extract_if(.., |part| is_reasoning(part)) {
                reasoning = reasoning.or(part.thinking).or(part.text);
            }
        }

        let mut message = Message::new(role, content::text(content, "content", on_media)?);
        message.reasoning = reasoning;
        message.parts = kept_parts;
        if self.images.is_some_and(|images| !images.is_empty()) {
            if on_media == OnMedia::Refuse {
                return Err(Error::invalid_param("images", format!("is not empty; {}", content::ONLY_TEXT)));
            }
            message.content += &format!("\n{}", content::omission("image"));
        }
        // Templates ask whether a key is there, and clients send null for one that is not.
        message.extra = self.extra.into_iter().filter(|(_, value)| !value.is_null()).collect();
        for (index, call) in self.tool_calls.into_iter().flatten().enumerate() {
            let function = required(call.function, &format!("tool_calls[{index}].function"))?;
            let name = required(function.name, &format!("tool_calls[{index}].function.name"))?;
            message.add_call(&call.id.unwrap_or_default(), &name, function.arguments);
        }
        Ok(message)
    }
}

fn is_reasoning(part: &Part) -> bool {
    matches!(part.kind.as_deref(), Some("thinking" | "reasoning"))
}

fn as_content_part(part: &Part) -> Option<ContentPart> {
    if is_reasoning(part) {
        part.thinking.clone().or(part.text.clone()).map(ContentPart::Thinking)
    } else {
        part.text.clone().map(ContentPart::Text)
    }
}
