//! The text side of a served model that generates: its template, its tokenizer and its default settings.

use std::sync::Arc;

use crate::chat::{Chat, Settings, Tokenizer};
use crate::protocol::TokenBytes;
use crate::{Checkpoint, Error, Result};

/// What the operator has put in the place of a checkpoint's own template and defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    /// The source of a Jinja chat template.
    pub template: Option<String>,
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// These stop strings add to the checkpoint's and to a request's.
    pub stop: Vec<String>,
}

impl Overrides {
    pub fn apply_to(&self, mut settings: Settings) -> Result<Settings> {
        let sampling = &mut settings.sampling;
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        for (value, given) in [
            (&mut sampling.temperature, self.temperature),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.repetition_penalty, self.repetition_penalty),
            (&mut sampling.presence_penalty, self.presence_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
        ] {
            *value = given.unwrap_or(*value);
        }
        sampling.check()?;
        settings.stop.extend_from_slice(&self.stop);
        Ok(settings)
    }
}

pub struct TextModel {
    /// The chat and its defaults. If the model can only continue text, this says why.
    chat: Result<(Arc<Chat>, Settings), String>,
    pub tokenizer: Option<Tokenizer>,
    /// The defaults for raw prompts.
    pub completion_settings: Settings,
}

impl TextModel {
    pub async fn load(checkpoint: &Checkpoint, overrides: &Overrides) -> Result<Self> {
        let (chat, tokenizer) = match Chat::load_with_template(checkpoint, overrides.template.as_deref()).await {
            Ok(chat) => {
                let (settings, tokenizer) = (overrides.apply_to(chat.settings())?, chat.tokenizer().clone());
                (Ok((Arc::new(chat), settings)), Some(tokenizer))
            }
            Err(error) if overrides.template.is_some() => return Err(error),
            Err(error) => {
                log::warn!("only /v1/completions will work: {error}");
                (Err(error.to_string()), Tokenizer::load_if_present(checkpoint).await?)
            }
        };
        let completion_settings = Settings::load_for_continuation(checkpoint, tokenizer.as_ref()).await?;
        Ok(Self { chat, tokenizer, completion_settings: overrides.apply_to(completion_settings)? })
    }

    pub fn chat(&self) -> Result<&Arc<Chat>> {
        Ok(&self.chat_and_settings()?.0)
    }

    /// The defaults for conversations.
    pub fn chat_settings(&self) -> Result<&Settings> {
        Ok(&self.chat_and_settings()?.1)
    }

    /// Spells tokens for log-probabilities. Without a tokenizer, every token has no bytes.
    pub fn token_bytes(&self) -> TokenBytes {
        let tokenizer = self.tokenizer.clone();
        Box::new(move |id| tokenizer.as_ref().map(|tokenizer| tokenizer.token_bytes(id)).unwrap_or_default())
    }

    fn chat_and_settings(&self) -> Result<&(Arc<Chat>, Settings)> {
        self.chat.as_ref().map_err(|reason| Error::request(format!("{reason}; use /v1/completions")))
    }
}
