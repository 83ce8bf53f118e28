//! Checkpoints from the Hugging Face hub, kept in the cache that its other clients use.

mod cache;
mod client;
mod download;
mod names;
mod settings;
#[cfg(feature = "desktop")]
mod shelf;
#[cfg(test)]
mod tests;

use std::fs;

use self::cache::{Cache, Snapshot};
use self::client::{Client, Failure};
use self::names::ModelId;
use self::settings::Settings;
#[cfg(feature = "desktop")]
pub use self::shelf::Hub;
use super::checkpoint::{Checkpoint, Contents, Progress, TEXT_FILES};
use super::config::CONFIG_FILE;
use super::folder::Folder;
use super::index::{SHARD_LIST_FILE, ShardList, WEIGHTS_FILE, no_weights};
use crate::error::{Error, Result};

/// Which of a model's files [`Checkpoint::from_hub`] fetches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HubFiles {
    /// The config, the tokenizer and the chat template: enough to inspect a model or render a prompt.
    Text,
    /// Those and the weights.
    All,
}

impl Checkpoint {
    /// The main branch of the model `id`, such as `Qwen/Qwen3-0.6B`. Files that the cache lacks are downloaded, which
    /// blocks the calling thread; if it lacks none, the network is not used.
    ///
    /// Follows `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE`.
    pub async fn from_hub(id: &str, files: HubFiles, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        open(&Settings::new(|name| std::env::var_os(name))?, id, files, progress)
    }
}

fn open(settings: &Settings, id: &str, files: HubFiles, progress: &mut dyn FnMut(Progress)) -> Result<Checkpoint> {
    let id = ModelId::parse(id)?;
    let cache = Cache::new(&settings.cache, &id);
    let cached = cache.main().filter(|snapshot| is_usable(snapshot, files));
    // Another client may have cached a model without asking for every optional file. That will do if the hub cannot.
    let is_complete = |snapshot: &Snapshot| TEXT_FILES.iter().all(|file| snapshot.has(file) || snapshot.lacks(file));
    let snapshot = match cached {
        Some(snapshot) if settings.offline || is_complete(&snapshot) => snapshot,
        None if settings.offline => {
            let folder = settings.cache.display();
            return Err(Error::Hub(format!("{id} is not fully cached in {folder}, and HF_HUB_OFFLINE is set")));
        }
        _ => match (fetch(&Client::new(settings, &id), &cache, files, progress), cached) {
            (Ok(snapshot), _) => snapshot,
            (Err(failure), Some(snapshot)) => {
                log::warn!("using the files of {id} that are cached: {}", Error::from(failure));
                snapshot
            }
            (Err(failure), None) => return Err(failure.into()),
        },
    };
    let contents = if files == HubFiles::All { Contents::Everything } else { Contents::TextOnly };
    Ok(Checkpoint::new(&id, Folder(snapshot.folder()), contents))
}

fn is_usable(snapshot: &Snapshot, files: HubFiles) -> bool {
    let has_shards = || shard_list(snapshot).is_ok_and(|list| list.files().iter().all(|file| snapshot.has(file)));
    snapshot.has(CONFIG_FILE) && (files == HubFiles::Text || snapshot.has(WEIGHTS_FILE) || has_shards())
}

fn shard_list(snapshot: &Snapshot) -> Result<ShardList> {
    let path = snapshot.folder().join(SHARD_LIST_FILE);
    ShardList::parse(&fs::read(&path).map_err(Error::io(&path))?)
}

/// Takes every file from the commit that `main` names at the start.
fn fetch<'a>(
    client: &Client,
    cache: &'a Cache,
    files: HubFiles,
    progress: &mut dyn FnMut(Progress),
) -> Result<Snapshot<'a>, Failure> {
    let id = client.id;
    let commit = client.main_commit(CONFIG_FILE)?.ok_or_else(|| {
        Error::Hub(format!(
            "the hub has no model {id} with a {CONFIG_FILE}; check the id (GGUF repositories are not supported)"
        ))
    })?;
    let snapshot = cache.snapshot(commit);
    let mut obtain = |file: &str| download::obtain(client, &snapshot, file, progress);

    if !obtain(CONFIG_FILE)? {
        return Err(missing(id, CONFIG_FILE));
    }
    for file in TEXT_FILES {
        obtain(file)?;
    }
    if files == HubFiles::All && !obtain(WEIGHTS_FILE)? {
        if !obtain(SHARD_LIST_FILE)? {
            return Err(no_weights(&id.to_string(), &[]).into());
        }
        obtain_shards(client, &snapshot, progress)?;
    }
    snapshot.make_main()?;
    Ok(snapshot)
}

/// They are reported as one task, so that the time left is that of them all.
fn obtain_shards(client: &Client, snapshot: &Snapshot, progress: &mut dyn FnMut(Progress)) -> Result<(), Failure> {
    let (list, mut wanted) = (shard_list(snapshot)?, Vec::new());
    for file in list.files().into_iter().filter(|file| !snapshot.has(file)) {
        wanted.push((file, client.describe(&snapshot.commit, file)?.ok_or_else(|| missing(client.id, file))?.bytes));
    }
    let (mut earlier, total) = (0_u64, wanted.iter().map(|(_, bytes)| *bytes).fold(0, u64::saturating_add));
    for (file, bytes) in wanted {
        let what = "downloading the weights";
        let mut report = |part: Progress| progress(Progress { what, done: earlier.saturating_add(part.done), total });
        if !download::obtain(client, snapshot, file, &mut report)? {
            return Err(missing(client.id, file));
        }
        earlier = earlier.saturating_add(bytes);
    }
    Ok(())
}

fn missing(id: &ModelId, file: &str) -> Failure {
    Error::Hub(format!("{id} on the hub lacks {file}")).into()
}
