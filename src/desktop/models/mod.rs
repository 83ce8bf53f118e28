//! The models: where they are kept, how one is brought onto the GPU, and which one is there.

mod copies;
mod library;
mod loading;
mod meter;
mod plan;

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use eframe::egui::Context;
use eframe::epaint::util::hash;
pub use library::{Library, StoredKind, StoredModel};
pub use loading::{GpuLease, Loading, Step};
pub use meter::Meter;
pub use plan::Plan;

use super::conversation::SamplingChoice;
use super::task::Awaited;
use crate::chat::Chat;
use crate::runtime::worker::Worker;
use crate::server::{Listening, Server};
use crate::{Error, Result};

/// A model on the GPU. It leaves once this and its replies are dropped.
pub struct Loaded {
    pub plan: Plan,
    /// The context length, in tokens.
    pub context: usize,
    pub chat: Arc<Chat>,
    /// The window's replies and the API's are jobs of the same engine.
    pub worker: Worker,
    server: Arc<Server>,
    pub api: Option<Listening>,
    /// The token counts of attached files, by the hash of their text.
    token_counts: HashMap<u64, Awaited<usize>>,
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

    /// Starts the API, for programs on this computer only.
    pub fn serve(&mut self, port: u16) -> Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .map_err(|cause| Error::request(format!("cannot serve on port {port}: {cause}; choose another port")))?;
        self.api = Some(Listening::start(&self.server, listener)?);
        Ok(())
    }
}
