//! Reads chat requests in the browser. They are the same as the server's.

use serde_json::json;
use wasm_bindgen::prelude::*;

use super::completion::Completion;
use super::files::Files;
use super::to_js;
use crate::Result;
use crate::chat::fitting::Fitted;
use crate::chat::load_grammar_engine_for;
use crate::protocol::chat_completions::{ChatRequest, ChatResponder};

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

    /// Counts the tokens of the prompt that the JSON `body` of a chat request makes, with no turn left out.
    #[wasm_bindgen(js_name = countPromptTokens)]
    pub fn count_prompt_tokens(&self, body: &str, context: usize) -> Result<usize> {
        let request = ChatRequest::parse(body.as_bytes(), &self.0.settings())?;
        self.0.count_tokens(&request.conversation, &request.generation.settings, context)
    }

    /// Reads the JSON `body` of a chat request to the model called `model`, and makes its prompt and its grammar.
    pub async fn prepare(&self, body: &str, model: String, context: usize) -> Result<Completion> {
        let request = ChatRequest::parse(body.as_bytes(), &self.0.settings())?;
        let ChatRequest { conversation, generation, .. } = &request;
        let settings = &generation.settings;
        load_grammar_engine_for(conversation, settings).await?;
        let fitted = if request.may_truncate {
            self.0.prepare_fitting(conversation, settings, context)?
        } else {
            let (request, decoder) = self.0.prepare_within(conversation, settings, context)?;
            Fitted { request, decoder, dropped: 0 }
        };
        let tokenizer = self.0.tokenizer().clone();
        let responder = || ChatResponder::new(&request, model, Some(Box::new(move |id| tokenizer.token_bytes(id))));
        Completion::new(fitted, generation, responder)
    }
}
