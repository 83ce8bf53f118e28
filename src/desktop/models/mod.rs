//! The models: how one is brought onto the GPU, and which one is there.

mod downloads;
mod loading;
mod meter;
mod plan;

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

pub use downloads::Downloads;
use eframe::egui::Context;
use eframe::epaint::util::hash;
pub use loading::{GpuLease, Loading, Step};
pub use meter::Meter;
pub use plan::{Plan, engine_options};

use super::task::Awaited;
use crate::chat::Chat;
use crate::runtime::conversation::{Conversation, Question, SamplingChoice};
use crate::runtime::pool::{Generator, Offer};
use crate::server::{self, Access, Listening};
use crate::{Error, Result};

// The API has the limits that `warpweft serve` has by default.
const API_QUEUE_CAPACITY: usize = 256;
const API_MAX_BODY_BYTES: usize = 8 << 20;

/// A model on the GPU. It leaves once this and its replies are dropped.
pub struct Loaded {
    pub plan: Plan,
    /// The context length, in tokens.
    pub context: usize,
    pub chat: Arc<Chat>,
    /// The window's replies and the API's are jobs of the same engine.
    pub generator: Generator,
    offer: Arc<Offer>,
    pub api: Option<Listening>,
    /// The token counts of attached files, by the hash of their text.
    token_counts: HashMap<u64, Awaited<usize>>,
    /// Whether the last long message that was typed would fit the context, with the hash of that message.
    last_fit: Option<(u64, Awaited<bool>)>,
}

impl Loaded {
    pub fn recommended_sampling(&self) -> SamplingChoice {
        SamplingChoice::of(&self.chat.settings().sampling)
    }

    /// Returns the number of tokens in `text`, or `None` while they are being counted.
    pub fn tokens_in(&mut self, window: &Context, text: &str) -> Option<usize> {
        let count = self.token_counts.entry(hash(text)).or_insert_with(|| {
            let (tokenizer, text) = (self.chat.tokenizer().clone(), text.to_owned());
            Awaited::spawn(window, async move || Ok(tokenizer.encode(&text)?.len()))
        });
        count.get()?.as_ref().ok().copied()
    }

    /// Whether `question` is known to leave no room for a reply. A long one takes a moment to count.
    pub fn is_too_long(&mut self, window: &Context, conversation: &Conversation, question: &Question) -> bool {
        let (style, context) = (conversation.style(), self.context);
        let texts =
            || [&style.system_prompt, &question.text].into_iter().chain(question.files.iter().map(|it| &it.text));
        // A token has at least one byte.
        if texts().map(String::len).sum::<usize>() < context / 2 {
            return false;
        }
        let key = hash(Vec::from_iter(texts()));
        self.last_fit.take_if(|(counted, _)| *counted != key);
        let (_, fits) = self.last_fit.get_or_insert_with(|| {
            let messages = Conversation::new(style.clone(), 0).for_model_with(question, None);
            let (chat, settings) = (self.chat.clone(), style.apply_to(self.chat.settings()));
            (key, Awaited::spawn(window, async move || Ok(chat.fit(&messages, &settings, context)?.is_some())))
        });
        matches!(fits.get(), Some(Ok(false)))
    }

    /// Starts the API, for programs on this computer only.
    pub fn serve(&mut self, port: u16) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .map_err(|cause| Error::request(format!("cannot serve on port {port}: {cause}; choose another port")))?;
        let options = server::Options {
            access: Access::default(),
            has_one_model: true,
            max_queue: API_QUEUE_CAPACITY,
            max_body_bytes: API_MAX_BODY_BYTES,
            log: |line| log::info!("{line}"),
        };
        self.api = Some(Listening::start(listener, options, self.offer.clone(), self.generator.clone())?);
        Ok(())
    }
}
