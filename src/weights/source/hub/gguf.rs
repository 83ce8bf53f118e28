//! Picks one of a repository's GGUF models, and fetches its parts and nothing else.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::HubFiles;
use super::address::Address;
use super::cache::{Cache, Snapshot, create_parent};
use super::client::Client;
use super::fetch::fetch_together;
use super::names::is_plain_path;
use super::remote::RemoteFiles;
use super::retry::Failure;
use crate::atomic;
use crate::error::Error;
use crate::weights::checkpoint::{Checkpoint, Progress};
use crate::weights::container::gguf::choice::{GgufFile, is_gguf_name};
use crate::weights::container::gguf::parts::part_names;
use crate::weights::source::folder::Folder;

const LISTING_VERSION: u32 = 1;

/// The files of one commit, with their sizes. It is kept in the cache, so that the hub is asked once.
#[derive(Deserialize, Serialize)]
pub struct Listing {
    format_version: u32,
    files: BTreeMap<String, u64>,
}

impl Listing {
    /// Returns the listing of the cached commit, or else of the one that the revision has now.
    pub fn obtain<'a>(client: &Client, cache: &'a Cache) -> Result<(Snapshot<'a>, Self), Failure> {
        let pinned = match cache.main() {
            Some(snapshot) => match Self::cached(&snapshot) {
                Some(listing) => return Ok((snapshot, listing)),
                None => Some(snapshot.commit),
            },
            None => None,
        };
        let (commit, mut files) = client.list_files(pinned.as_ref())?;
        files.retain(|file, _| is_plain_path(file));
        let (snapshot, listing) = (cache.snapshot(commit), Self { format_version: LISTING_VERSION, files });
        if !listing.models().is_empty() {
            // In a cache that is read-only, the hub is simply asked again.
            let path = Self::path(&snapshot);
            let bytes = serde_json::to_string(&listing).expect("every key is a string");
            let _ = create_parent(&path).and_then(|()| atomic::write(&path, bytes));
            if pinned.is_none() {
                snapshot.make_main()?;
            }
        }
        Ok((snapshot, listing))
    }

    pub fn cached(snapshot: &Snapshot) -> Option<Self> {
        let listing: Self = serde_json::from_slice(&fs::read(Self::path(snapshot)).ok()?).ok()?;
        (listing.format_version == LISTING_VERSION && listing.files.keys().all(|file| is_plain_path(file)))
            .then_some(listing)
    }

    /// Whether the repository's only weights are GGUF files.
    pub fn is_only_gguf(&self) -> bool {
        !self.models().is_empty()
            && !self.files.keys().any(|file| file.ends_with(".safetensors") && !file.contains('/'))
    }

    fn models(&self) -> Vec<GgufFile> {
        GgufFile::among(self.files.iter().map(|(file, bytes)| (file.as_str(), *bytes)))
    }

    fn path(snapshot: &Snapshot) -> PathBuf {
        snapshot.cache.folder().join(".gguf_files").join(format!("{}.json", snapshot.commit.as_str()))
    }
}

/// Lists the GGUF models of which the snapshot has every part.
pub fn cached_models(snapshot: &Snapshot) -> Vec<GgufFile> {
    let mut files = Vec::new();
    list_files(&snapshot.folder(), "", &mut files);
    let mut models = GgufFile::among(files.iter().map(|(file, bytes)| (file.as_str(), *bytes)));
    models.retain(|model| part_names(&model.file).iter().all(|part| snapshot.has(part)));
    models
}

fn list_files(folder: &Path, prefix: &str, files: &mut Vec<(String, u64)>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            list_files(&entry.path(), &format!("{name}/"), files);
        } else if let Ok(metadata) = entry.path().metadata() {
            files.push((name, metadata.len()));
        }
    }
}

/// Opens the GGUF model that `address` names. With [`HubFiles::Text`], a model that is not cached is read in place, so
/// that only its header is transferred.
pub fn open(
    client: &Client,
    cache: &Cache,
    address: &Address,
    files: HubFiles,
    progress: &mut dyn FnMut(Progress),
) -> Result<Checkpoint, Failure> {
    let (snapshot, file) = choose(client, cache, address)?;
    let parts = part_names(&file);
    if !parts.iter().all(|part| snapshot.has(part)) {
        cache.settings.require_online(address)?;
        if files == HubFiles::Text {
            let remote = RemoteFiles::find(client, &snapshot.commit, &parts)?;
            return Ok(Checkpoint::of_gguf(address, remote, &file));
        }
        fetch_together(client, &snapshot, &parts, progress)?;
    }
    let checkpoint = Checkpoint::of_gguf(address, Folder(snapshot.folder()), &file);
    // The user did not choose where a damaged file is.
    match pollster::block_on(checkpoint.gguf_header()) {
        Err(error) if error.to_string().contains("is truncated") => Err(snapshot.damaged(&file, error).into()),
        outcome => Ok(outcome.map(drop).map(|()| checkpoint.clone())?),
    }
}

/// Returns the snapshot and the first file of the one model that `address` can mean.
fn choose<'a>(client: &Client, cache: &'a Cache, address: &Address) -> Result<(Snapshot<'a>, String), Failure> {
    let tag = address.tag.as_deref();
    let matching = |mut models: Vec<GgufFile>| {
        models.retain(|model| tag.is_none_or(|tag| model.matches(tag)));
        models
    };
    // Without a tag, the repository may have more models than the cache does.
    if let Some(snapshot) = cache.main().filter(|_| tag.is_some() || cache.settings.offline.is_some())
        && let [only] = &matching(cached_models(&snapshot))[..]
    {
        return Ok((snapshot, only.file.clone()));
    }
    if cache.main().and_then(|snapshot| Listing::cached(&snapshot)).is_none() {
        cache.settings.require_online(address)?;
    }
    // A file's own name needs no listing, which a mirror may not serve.
    if let Some(file) = tag.filter(|tag| is_gguf_name(tag)) {
        if let Some(snapshot) = cache.main() {
            return Ok((snapshot, file.into()));
        }
        if let Some(commit) = client.main_commit(file)? {
            let snapshot = cache.snapshot(commit);
            snapshot.make_main()?;
            return Ok((snapshot, file.into()));
        }
    }

    let (snapshot, listing) = Listing::obtain(client, cache)?;
    let place = Address { tag: None, ..address.clone() }.to_string();
    let file = GgufFile::choose(listing.models(), tag, &place, |model| format!("{place}:{}", model.tag))?;
    Ok((snapshot, file.ok_or_else(|| Error::Hub(format!("{place} has no GGUF files")))?))
}
