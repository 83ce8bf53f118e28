//! From an OpenAI chat request to the pieces of its reply.

use js_sys::Function;
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;

use super::engine::Engine;
use super::files::Files;
use super::{fields, to_js};
use crate::chat::fitting::Fitted;
use crate::chat::{Conversation, Fields, Reply, ReplyEvent, ReplyStream, ToolChoice};
use crate::{FinishReason, Result};

/// A model's template and tokenizer. It can count tokens while a reply is under way.
#[wasm_bindgen]
pub struct Chat(crate::chat::Chat);

#[wasm_bindgen]
impl Chat {
    pub async fn load(files: Files) -> Result<Chat> {
        crate::chat::Chat::load(&files.into_checkpoint()).await.map(Self)
    }

    /// The sampling that the checkpoint recommends.
    pub fn defaults(&self) -> JsValue {
        let sampling = self.0.settings().sampling;
        // Widened as it is, 0.6 would become 0.6000000238418579.
        let decimal = |value: f32| value.to_string().parse::<f64>().ok();
        to_js(json!({
            "temperature": decimal(sampling.temperature),
            "top_p": decimal(sampling.top_p),
            "top_k": sampling.top_k,
            "min_p": decimal(sampling.min_p),
            "repetition_penalty": decimal(sampling.repetition_penalty),
        }))
    }

    #[wasm_bindgen(js_name = countTokens)]
    pub fn count_tokens(&self, text: &str, context: usize) -> Result<usize> {
        self.0.tokenizer().check_length(text, context)?;
        Ok(self.0.tokenizer().encode(text)?.len())
    }

    /// Calls `listener` once the request is accepted and after each step, until it returns false.
    pub async fn reply(&self, engine: &mut Engine, request: JsValue, listener: Function) -> Result<()> {
        let Fitted { request, decoder, dropped } = self.prepare(fields(&request)?, engine.inner.context())?;
        let prompt_tokens = request.ids().len();
        let mut stream = ReplyStream::start(&mut engine.inner, request, decoder)?;
        let mut news = Some(Vec::new());
        while let Some(events) = news {
            let step = json!({
                "pieces": events.into_iter().filter_map(piece).collect::<Value>(),
                "finishReason": finish_reason(stream.reply()),
                "promptTokens": prompt_tokens,
                "cachedTokens": stream.cached_tokens(),
                "replyTokens": stream.reply().ids.len(),
                "droppedMessages": dropped,
            });
            if listener.call1(&JsValue::NULL, &to_js(step)) != Ok(JsValue::TRUE) {
                break;
            }
            news = stream.next_events().await?;
        }
        Ok(())
    }
}

impl Chat {
    fn prepare(&self, mut request: Fields, context: usize) -> Result<Fitted> {
        let (conversation, mut settings) = (Conversation::take_from(&mut request)?, self.0.settings());
        request.read_sampling(&mut settings.sampling)?;
        settings.stop = request.strings("stop")?;
        settings.max_tokens = request.take("max_completion_tokens")?.or(request.take("max_tokens")?);
        settings.parallel_calls = request.take("parallel_tool_calls")?.unwrap_or(true);
        if either(&mut request, "tool_choice", ["auto", "none"])? {
            settings.tool_choice = ToolChoice::None;
        }
        let may_drop = either(&mut request, "truncation", ["disabled", "auto"])?;
        let is_neutral = |key: &str, value: &Value| value.is_null() || (key == "n" && *value == 1);
        if let Some((key, _)) = request.entries.iter().find(|(key, value)| !is_neutral(key, value)) {
            return Err(request.refuse(key, "is not supported in a browser"));
        }
        if may_drop {
            return self.0.prepare_fitting(&conversation, &settings, context);
        }
        let (request, decoder) = self.0.prepare_within(&conversation, &settings, context)?;
        Ok(Fitted { request, decoder, dropped: 0 })
    }
}

/// Whether `key` has the `other` value.
fn either(request: &mut Fields, key: &str, [default, other]: [&str; 2]) -> Result<bool> {
    match request.take::<Value>(key)? {
        Some(value) if value == other => Ok(true),
        Some(value) if value != default => Err(request.refuse(key, &format!("must be {default} or {other}"))),
        _ => Ok(false),
    }
}

fn piece(event: ReplyEvent) -> Option<Value> {
    let (kind, text) = match event {
        ReplyEvent::Reasoning(text) => ("reasoning", text),
        ReplyEvent::Text(text) => ("text", text),
        ReplyEvent::Call(name) => ("call", name),
        ReplyEvent::Arguments(text) => ("arguments", text),
        ReplyEvent::Done(_) => return None,
    };
    Some(json!({"kind": kind, "text": text}))
}

fn finish_reason(reply: &Reply) -> Option<&'static str> {
    reply.finish_reason.map(|reason| match reason {
        FinishReason::Length => "length",
        FinishReason::Stop if reply.tool_calls.is_empty() => "stop",
        FinishReason::Stop => "tool_calls",
    })
}
