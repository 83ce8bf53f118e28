//! Chat completions in the browser, with the same requests and responses as the server's.

use js_sys::{Array, Function};
use serde_json::json;
use wasm_bindgen::prelude::*;

use super::engine::Engine;
use super::files::Files;
use super::to_js;
use crate::chat::fitting::Fitted;
use crate::chat::{ReplyEvent, ReplyStream, ToolChoice};
use crate::protocol::chat_completions::{ChatRequest, ChatResponder, DONE};
use crate::protocol::{Responder, Update, Usage};
use crate::{Error, Result};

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
        self.0.tokenizer().count_tokens(text, context)
    }

    /// Answers the JSON `body` of a chat request as the model called `model`. `listener` is called once the request is
    /// accepted and after each step, until it returns false. It gets the JSON of the step's chunks, or at the end that
    /// of the whole completion, and how many of the oldest messages were dropped.
    pub async fn reply(&self, engine: &mut Engine, body: &str, model: String, listener: Function) -> Result<()> {
        let request = ChatRequest::parse(body.as_bytes(), &self.0.settings())?;
        let Fitted { request: engine_request, decoder, dropped } = self.prepare(&request, engine.inner.context())?;
        let is_streamed = request.generation.is_streamed;
        let emit = |bodies: Vec<String>| {
            let bodies: Array = bodies.into_iter().map(JsValue::from).collect();
            listener.call2(&JsValue::NULL, &bodies, &dropped.into()) == Ok(JsValue::TRUE)
        };

        let mut responder = ChatResponder::new(&request, model, None);
        let mut usage = Usage { prompt_tokens: engine_request.ids().len(), ..Usage::default() };
        let mut stream = ReplyStream::start(&mut engine.inner, engine_request, decoder)?;
        let mut chunks = if is_streamed { responder.begin(usage) } else { Vec::new() };
        while emit(chunks.drain(..).map(|chunk| chunk.data).collect()) {
            let Some(events) = stream.next_events().await? else { break };
            for update in updates(&stream, usage.generated_tokens, events) {
                usage.count(&update, true);
                chunks.extend(responder.update(0, update, usage));
            }
        }
        if stream.reply().finish_reason.is_some() {
            let last = responder.end(usage).into_iter().map(|chunk| chunk.data).filter(|data| data != DONE);
            emit(if is_streamed { last.collect() } else { vec![responder.whole(usage)] });
        }
        Ok(())
    }
}

impl Chat {
    fn prepare(&self, request: &ChatRequest, context: usize) -> Result<Fitted> {
        let ChatRequest { conversation, generation, .. } = request;
        let settings = &generation.settings;
        let unsupported = [
            ("n", generation.replies_per_prompt != 1),
            ("logprobs", generation.logprobs.is_some()),
            ("response_format", settings.schema.is_some()),
            ("tool_choice", !matches!(settings.tool_choice, ToolChoice::Auto | ToolChoice::None)),
        ];
        if let Some((key, _)) = unsupported.into_iter().find(|(_, is_asked_for)| *is_asked_for) {
            return Err(Error::invalid_param(key, "is not supported in a browser"));
        }
        let mut fitted = if request.may_truncate {
            self.0.prepare_fitting(conversation, settings, context)?
        } else {
            let (request, decoder) = self.0.prepare_within(conversation, settings, context)?;
            Fitted { request, decoder, dropped: 0 }
        };
        generation.apply_to(&mut fitted.request, 0);
        Ok(fitted)
    }
}

/// The updates for one step of `stream`, which gave `events`. Its first `known_tokens` tokens have had theirs.
fn updates(stream: &ReplyStream, known_tokens: usize, mut events: Vec<ReplyEvent>) -> Vec<Update> {
    let reply = stream.reply();
    let mut updates = Vec::new();
    for id in &reply.ids[known_tokens..] {
        updates.push(Update::Token { id: *id, logprobs: None, events: std::mem::take(&mut events) });
    }
    if reply.finish_reason.is_some() {
        updates.push(Update::Done { events, reply: reply.clone(), cached_tokens: stream.cached_tokens().unwrap_or(0) });
    }
    updates
}
