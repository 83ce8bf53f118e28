//! The served model's names, and its template, tokenizer and default settings.

use std::sync::Arc;

use axum::http::StatusCode;

use crate::chat::{Chat, Settings, Tokenizer};
use crate::printable::printable;
use crate::protocol::{ApiError, TokenBytes};
use crate::{Checkpoint, Error, Result};

pub struct Model {
    name: String,
    /// The names of the LoRA adapters, in the engine's order.
    lora_names: Vec<String>,
    /// If the model can only continue text, this says why.
    chat: Result<Arc<Chat>, String>,
    pub(super) tokenizer: Option<Tokenizer>,
    /// The defaults for raw prompts. Those for conversations come with [`Self::chat`].
    pub(super) completion_settings: Settings,
    pub(super) created: jiff::Timestamp,
}

impl Model {
    pub async fn load(checkpoint: &Checkpoint, name: String, lora_names: Vec<String>) -> Result<Self> {
        for (index, lora_name) in lora_names.iter().enumerate() {
            if *lora_name == name || lora_names[..index].contains(lora_name) {
                let advice = "name an adapter with --lora NAME=DIR";
                return Err(Error::request(format!("two models are called {lora_name:?}; {advice}")));
            }
        }
        let chat = Chat::load(checkpoint).await.map(Arc::new).map_err(|error| error.to_string());
        let tokenizer = match &chat {
            Ok(chat) => Some(chat.tokenizer().clone()),
            Err(reason) => {
                log::warn!("only /v1/completions will work: {reason}");
                Tokenizer::load_if_present(checkpoint).await?
            }
        };
        let completion_settings = Settings::load_for_continuation(checkpoint, tokenizer.as_ref()).await?;
        Ok(Self { name, lora_names, chat, tokenizer, completion_settings, created: jiff::Timestamp::now() })
    }

    pub fn chat(&self) -> Result<&Arc<Chat>> {
        self.chat.as_ref().map_err(|reason| Error::request(format!("{reason}; use /v1/completions")))
    }

    /// The model's own name, and then those of its LoRA adapters.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.lora_names).map(String::as_str)
    }

    /// The name of what answers for a request's `model`, and the index of its LoRA adapter. Where there is no choice,
    /// any name will do, since many clients have one built in.
    pub(super) fn choose(&self, requested: Option<&str>) -> Result<(String, Option<usize>), ApiError> {
        let Some(name) = requested.filter(|name| *name != self.name && !self.lora_names.is_empty()) else {
            return Ok((self.name.clone(), None));
        };
        match self.lora_names.iter().position(|lora_name| lora_name == name) {
            Some(index) => Ok((name.into(), Some(index))),
            None => Err(self.unknown(name)),
        }
    }

    pub(super) fn unknown(&self, name: &str) -> ApiError {
        let message = format!("there is no model {:?}, only {:?}", printable(name), self.names().collect::<Vec<_>>());
        ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
    }

    /// Spells tokens for log-probabilities. Without a tokenizer, every token has no bytes.
    pub(super) fn token_bytes(&self) -> TokenBytes {
        let tokenizer = self.tokenizer.clone();
        Box::new(move |id| tokenizer.as_ref().map(|tokenizer| tokenizer.token_bytes(id)).unwrap_or_default())
    }
}
