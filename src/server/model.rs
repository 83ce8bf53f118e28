//! The served model's names and its text side.

use std::sync::Arc;

use axum::http::StatusCode;

use super::ApiError;
use crate::chat::{Chat, Settings, Tokenizer};
use crate::weights::printable;
use crate::{Checkpoint, Error, Result};

pub struct Model {
    name: String,
    /// In the engine's order.
    adapter_names: Vec<String>,
    /// Or why it can only continue text.
    chat: Result<Arc<Chat>, String>,
    pub(super) tokenizer: Option<Tokenizer>,
    pub(super) settings: Settings,
    /// In Unix seconds.
    pub(super) created: i64,
}

impl Model {
    pub async fn load(checkpoint: &Checkpoint, name: String, adapter_names: Vec<String>) -> Result<Self> {
        let chat = Chat::load(checkpoint).await.map(Arc::new).map_err(|error| error.to_string());
        let tokenizer = match &chat {
            Ok(chat) => Some(chat.tokenizer().clone()),
            Err(reason) => {
                log::warn!("only /v1/completions will work: {reason}");
                Tokenizer::load_if_present(checkpoint).await?
            }
        };
        let settings = Settings::load(checkpoint, tokenizer.as_ref()).await?;
        let model =
            Self { name, adapter_names, chat, tokenizer, settings, created: jiff::Timestamp::now().as_second() };
        let repeated = model.names().enumerate().find(|(index, name)| model.names().take(*index).any(|it| it == *name));
        match repeated.map(|(_, name)| format!("two models are called {name:?}; name an adapter with --lora NAME=DIR"))
        {
            Some(message) => Err(Error::request(message)),
            None => Ok(model),
        }
    }

    /// Its own first.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.adapter_names).map(String::as_str)
    }

    /// The name of what answers for a request's `model`, and its adapter. Where there is no choice, any name will do,
    /// as many clients have one built in.
    pub(super) fn choose(&self, name: Option<String>) -> Result<(String, Option<usize>), ApiError> {
        match name.filter(|name| *name != self.name && !self.adapter_names.is_empty()) {
            None => Ok((self.name.clone(), None)),
            Some(name) => match self.adapter_names.iter().position(|it| *it == name) {
                None => Err(self.unknown(&name)),
                adapter => Ok((name, adapter)),
            },
        }
    }

    pub(super) fn unknown(&self, name: &str) -> ApiError {
        let message = format!("there is no model {:?}, only {:?}", printable(name), self.names().collect::<Vec<_>>());
        ApiError::new(StatusCode::NOT_FOUND, message).coded("model_not_found")
    }

    pub fn chat(&self) -> Result<&Arc<Chat>> {
        self.chat.as_ref().map_err(|reason| Error::request(format!("{reason}; use /v1/completions")))
    }
}
