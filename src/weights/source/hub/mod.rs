//! Checkpoints from the Hugging Face hub, kept in the cache that its other clients use.
//!
//! The rules are those of the `huggingface_hub` Python package, with one difference: once the cache names a commit for
//! a model, every missing file is fetched at that commit. A cached model therefore never changes by itself, and the
//! `refs/main` that another client wrote moves only when the user asks for an update.

mod address;
mod cache;
mod client;
mod download;
mod fetch;
mod gguf;
#[cfg(any(feature = "cli", feature = "desktop"))]
mod listing;
#[cfg(any(feature = "cli", feature = "desktop"))]
mod management;
mod names;
mod pieces;
mod proxy;
mod remote;
mod retry;
mod settings;
mod shared_blobs;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::time::Duration;

pub use self::address::Address;
use self::cache::{Cache, Snapshot};
use self::client::Client;
use self::gguf::Listing;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub use self::listing::{entries, files_within};
use self::retry::Failure;
use self::settings::Settings;
use crate::error::Result;
use crate::weights::checkpoint::{Checkpoint, Contents, Progress};
use crate::weights::source::folder::Folder;

/// Which of a model's files [`Checkpoint::from_hub`] fetches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HubFiles {
    /// The config, the tokenizer and the chat template: enough to inspect a model or render a prompt. Of a GGUF
    /// model, this is the header, which is read from the hub and not kept.
    Text,
    /// The text files and the weights.
    All,
}

impl Checkpoint {
    /// Opens the model `id`, such as `Qwen/Qwen3-0.6B`. `@REVISION` after it picks a branch, a tag or a commit, and
    /// `:Q4_K_M` one of its GGUF models. The address of a repository's page or of a GGUF file will do too.
    ///
    /// Files that the cache lacks are downloaded, which blocks the calling thread; if it lacks none, the network is not
    /// used.
    ///
    /// It follows `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and the other variables of the hub's clients.
    pub async fn from_hub(id: &str, files: HubFiles, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        Hub::from_environment()?.open(id, files, progress, &|_| {})
    }
}

/// The hub and its cache, as the environment variables describe them.
#[derive(Clone)]
pub struct Hub {
    settings: Settings,
}

impl Hub {
    /// Reads this process's environment variables.
    pub fn from_environment() -> Result<Self> {
        Self::new(|name| std::env::var_os(name))
    }

    /// Takes the value of each environment variable from `variable`.
    pub fn new(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        Ok(Self { settings: Settings::new(variable)? })
    }

    /// Does what [`Checkpoint::from_hub`] does. While the hub's rate limit holds the download up, `on_rate_limit` is
    /// called every second with the time that is left.
    pub fn open(
        &self,
        id: &str,
        files: HubFiles,
        progress: &mut dyn FnMut(Progress),
        on_rate_limit: &dyn Fn(Duration),
    ) -> Result<Checkpoint> {
        let address = self.address(id)?;
        let cache = Cache::new(&self.settings, &address.id, &address.revision);
        let client = || Client::new(&self.settings, &address.id, &address.revision, on_rate_limit);
        let listed = cache.main().and_then(|snapshot| Listing::cached(&snapshot));
        if address.tag.is_some() || listed.is_some_and(|listing| listing.is_only_gguf()) {
            return Ok(gguf::open(&client(), &cache, &address, files, progress)?);
        }
        let outcome = self.complete_snapshot(client(), &cache, files, progress);
        // A repository of GGUF files has no config, or has one without weights and most often without a tokenizer.
        let may_be_gguf = match &outcome {
            Ok(snapshot) => !snapshot.has_weights() && snapshot.lacks("tokenizer.json") && !snapshot.has("vocab.json"),
            Err(failure) => matches!(failure, Failure::OtherLayout(_)) || self.settings.offline.is_some(),
        };
        if may_be_gguf && self.has_only_gguf(&client(), &cache)? {
            return Ok(gguf::open(&client(), &cache, &address, files, progress)?);
        }
        let snapshot = outcome?;
        snapshot.check_files(files)?;
        let contents = if files == HubFiles::All { Contents::Everything } else { Contents::TextOnly };
        Ok(Checkpoint::new(&address, Folder(snapshot.folder()), contents))
    }

    /// Returns the same hub with all requests forbidden.
    #[cfg(feature = "cli")]
    pub fn offline(mut self) -> Self {
        self.settings.offline.get_or_insert("offline use");
        self
    }

    /// Reads a model's id or address.
    pub fn address(&self, text: &str) -> Result<Address> {
        Address::parse(text, &self.settings.endpoint)
    }

    /// Whether the repository's only weights are GGUF files. A refusal to list the files counts as no.
    fn has_only_gguf(&self, client: &Client, cache: &Cache) -> Result<bool> {
        if self.settings.offline.is_some() {
            return Ok(cache.main().is_some_and(|snapshot| !gguf::cached_models(&snapshot).is_empty()));
        }
        match Listing::obtain(client, cache) {
            Ok((_, listing)) => Ok(listing.is_only_gguf()),
            Err(Failure::Permanent(_)) => Ok(false),
            Err(failure) => Err(failure.into()),
        }
    }

    /// Returns a snapshot that has `files`, and asks the hub only for what the cache cannot answer.
    fn complete_snapshot<'a>(
        &self,
        mut client: Client,
        cache: &'a Cache,
        files: HubFiles,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Snapshot<'a>, Failure> {
        let id = client.id;
        let Some(cached) = cache.main().filter(|snapshot| snapshot.is_usable(files)) else {
            self.settings.require_online(id)?;
            return fetch::fetch(&client, cache, files, progress);
        };
        if self.settings.offline.is_some() || cached.unknown_text_files().is_empty() {
            return Ok(cached);
        }
        // Another client cached the model without asking for every optional file. Most of those do not exist, so they
        // are not worth waiting for unless the tokenizer is among them.
        if cached.has("tokenizer.json") {
            client.fail_fast();
        }
        if let Err(failure) = fetch::fetch(&client, cache, files, progress) {
            log::warn!("using the files of {id} that are cached: {failure}");
        }
        Ok(cached)
    }
}
