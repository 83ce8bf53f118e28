//! One model's part of the hub cache.
//!
//! ```text
//! models--owner--name/refs/REVISION              the commit of a branch or a tag, such as main
//! models--owner--name/blobs/ETAG                 a verified file, or a link into the shared blob store
//! models--owner--name/blobs/ETAG.incomplete      a download that can be resumed
//! models--owner--name/blobs/ETAG.from-N.incomplete   a later piece of it, which starts at byte N
//! models--owner--name/snapshots/COMMIT/FILE      a link to a blob
//! models--owner--name/.no_exist/COMMIT/FILE      empty: the commit has no such file
//! models--owner--name/trees/COMMIT.json          all of the commit's files, if huggingface_hub has listed them
//! models--owner--name/.gguf_files/COMMIT.json    the same with their sizes, if the commit has GGUF files
//! models--owner--name/.pinned/COMMIT             empty: the commit was asked for by its hash
//! .locks/models--owner--name/ETAG.lock           held while the blob is written
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::HubFiles;
use super::names::{Hash, ModelId, Revision};
use super::settings::Settings;
use crate::atomic;
use crate::config::CONFIG_FILE;
use crate::error::{Error, Result};
use crate::weights::checkpoint::{EMBEDDING_FILES, TEXT_FILES};
use crate::weights::container::index::{ShardList, TensorIndex, is_shard_list, weight_file_candidates};
use crate::weights::source::folder::Folder;

/// The mode that huggingface_hub gives to lock files, so that the members of a group can share a cache.
const LOCK_MODE: u32 = 0o664;

pub struct Cache<'a> {
    pub settings: &'a Settings,
    /// The name of the model's folder, such as `models--owner--name`.
    pub folder_name: String,
    revision: Revision,
}

impl<'a> Cache<'a> {
    pub fn new(settings: &'a Settings, id: &ModelId, revision: &Revision) -> Self {
        Self { settings, folder_name: id.folder_name(), revision: revision.clone() }
    }

    pub fn folder(&self) -> PathBuf {
        self.settings.cache.join(&self.folder_name)
    }

    pub fn main_ref(&self) -> PathBuf {
        self.folder().join("refs").join(self.revision.as_str())
    }

    /// Returns the snapshot of the commit that the revision had when a client last fetched from it.
    pub fn main(&self) -> Option<Snapshot<'_>> {
        let commit = self.revision.commit().or_else(|| Hash::parse(&fs::read_to_string(self.main_ref()).ok()?))?;
        Some(self.snapshot(commit)).filter(|snapshot| snapshot.folder().is_dir())
    }

    pub fn snapshot(&self, commit: Hash) -> Snapshot<'_> {
        Snapshot { cache: self, commit }
    }

    pub fn lock_path(&self, blob_name: &str) -> PathBuf {
        self.settings.cache.join(".locks").join(&self.folder_name).join(format!("{blob_name}.lock"))
    }

    /// Waits for any other process that is downloading the blob `name`.
    pub fn lock_blob(&self, name: &str) -> Result<LockedBlob> {
        let lock_path = self.lock_path(name);
        let path = self.folder().join("blobs").join(name);
        create_parent(&lock_path)?;
        create_parent(&path)?;
        let lock = lock_file(&lock_path, LOCK_MODE).map_err(Error::io(&lock_path))?;
        Ok(LockedBlob { name: name.into(), path, _lock: lock })
    }
}

/// A blob that no other process writes while this lasts.
pub struct LockedBlob {
    pub name: String,
    pub path: PathBuf,
    _lock: File,
}

/// The cached files of one commit. File names are relative, with `/` after a folder.
pub struct Snapshot<'a> {
    pub cache: &'a Cache<'a>,
    pub commit: Hash,
}

/// What huggingface_hub keeps in `trees/`.
#[derive(Deserialize)]
struct TreeListing {
    format_version: u32,
    files: BTreeMap<String, IgnoredAny>,
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        self.cache.folder().join("snapshots").join(self.commit.as_str())
    }

    pub fn has(&self, file: &str) -> bool {
        self.folder().join(file).is_file()
    }

    /// Whether the hub has said that the commit has no such file.
    pub fn lacks(&self, file: &str) -> bool {
        self.absence_marker(file).is_file()
    }

    /// Whether it has a config and, if `files` asks for them, all of the weights.
    pub fn is_usable(&self, files: HubFiles) -> bool {
        self.has(CONFIG_FILE) && (files == HubFiles::Text || self.has_weights())
    }

    pub fn has_weights(&self) -> bool {
        self.weight_files().is_ok_and(|files| files.iter().all(|file| self.has(file)))
    }

    /// Whether an optional file would be read. The older form of a tokenizer is not if the snapshot has the newer.
    pub fn needs(&self, file: &str) -> bool {
        match file {
            "vocab.json" | "merges.txt" => !self.has("tokenizer.json"),
            _ => !EMBEDDING_FILES.contains(&file) || self.has("modules.json"),
        }
    }

    /// Returns the optional files that are needed, and neither cached nor known to be missing.
    pub fn unknown_text_files(&self) -> Vec<&'static str> {
        let mut files = TEXT_FILES.to_vec();
        files.retain(|file| self.needs(file) && !self.has(file) && !self.lacks(file));
        if let Some(tree) = self.tree_listing() {
            files.retain(|file| tree.files.contains_key(*file));
        }
        files
    }

    /// Returns the files that may hold the weights or list their shards, in order of preference.
    pub fn weight_file_candidates(&self) -> Result<Vec<String>> {
        let config = fs::read(self.folder().join(CONFIG_FILE)).ok();
        weight_file_candidates(config.as_deref()).map_err(|error| self.damaged(CONFIG_FILE, error))
    }

    /// Returns the files that the cached list of shards `list_file` names.
    pub fn shard_files(&self, list_file: &str) -> Result<Vec<String>> {
        let path = self.folder().join(list_file);
        let list = ShardList::parse(list_file, &fs::read(&path).map_err(Error::io(&path))?);
        let list = list.map_err(|error| self.damaged(list_file, error))?;
        Ok(list.files().into_iter().map(String::from).collect())
    }

    /// Fails with the path of a cached file that is truncated, since the user did not choose where it is.
    pub fn check_files(&self, files: HubFiles) -> Result<()> {
        let json_files = TEXT_FILES.into_iter().chain([CONFIG_FILE]).filter(|file| file.ends_with(".json"));
        for file in json_files {
            let Ok(bytes) = fs::read(self.folder().join(file)) else { continue };
            if serde_json::from_slice::<IgnoredAny>(&bytes).is_err_and(|cause| cause.is_eof()) {
                return Err(self.damaged(file, Error::Checkpoint(format!("{file} is truncated"))));
            }
        }
        if files == HubFiles::All {
            for file in self.weight_files()? {
                let header = pollster::block_on(TensorIndex::of_file(&Folder(self.folder()), &file));
                header.map_err(|error| self.damaged(&file, error))?;
            }
        }
        Ok(())
    }

    /// Remembers that the commit has no such file. In a cache that is read-only, the hub is simply asked again.
    pub fn note_absence(&self, file: &str) {
        let marker = self.absence_marker(file);
        if create_parent(&marker).is_ok() {
            let _ = File::create_new(marker);
        }
    }

    /// Records that the revision means this commit.
    pub fn make_main(&self) -> Result<()> {
        fs::create_dir_all(self.folder()).map_err(Error::io(self.folder()))?;
        let (path, contents) = match self.cache.revision.commit() {
            Some(_) => (self.pin(), ""),
            None => (self.cache.main_ref(), self.commit.as_str()),
        };
        create_parent(&path)?;
        atomic::write(&path, contents)
    }

    /// Returns the file that tells a commit which was asked for from one that a branch has left behind.
    pub fn pin(&self) -> PathBuf {
        self.cache.folder().join(".pinned").join(self.commit.as_str())
    }

    /// Makes `blob` the snapshot's `file`. Without symbolic links, a blob that `is_new` moves into the snapshot, and
    /// any other is copied, as older snapshots may link to it.
    pub fn link(&self, file: &str, blob: &LockedBlob, is_new: bool) -> Result<()> {
        let path = self.folder().join(file);
        create_parent(&path)?;
        // A link that stands there has lost its blob.
        if path.is_symlink() {
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        let _ = fs::remove_file(self.absence_marker(file));

        let target = format!("{}blobs/{}", "../".repeat(2 + file.matches('/').count()), blob.name);
        if self.cache.settings.symlinks && symlink(&target, &path).is_ok() {
            return Ok(());
        }
        if is_new {
            return fs::rename(&blob.path, &path).map_err(Error::io(&path));
        }
        let copy = || {
            let mut copy = atomic::AtomicFile::create(&path)?;
            io::copy(&mut File::open(&blob.path)?, &mut copy)?;
            copy.commit()
        };
        copy().map_err(Error::io(&path))
    }

    fn weight_files(&self) -> Result<Vec<String>> {
        let candidates = self.weight_file_candidates()?;
        let file = candidates.iter().find(|file| self.has(file)).unwrap_or(&candidates[0]);
        if is_shard_list(file) { self.shard_files(file) } else { Ok(vec![file.clone()]) }
    }

    fn tree_listing(&self) -> Option<TreeListing> {
        let path = self.cache.folder().join("trees").join(format!("{}.json", self.commit.as_str()));
        let listing: TreeListing = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        (listing.format_version == 1).then_some(listing)
    }

    fn absence_marker(&self, file: &str) -> PathBuf {
        self.cache.folder().join(".no_exist").join(self.commit.as_str()).join(file)
    }

    pub fn damaged(&self, file: &str, error: Error) -> Error {
        let path = self.folder().join(file);
        Error::Checkpoint(format!("{error}. It is cached as {}, and is fetched anew once deleted", path.display()))
    }
}

/// Waits for an exclusive lock on the file `path`. A new file gets the Unix `mode`, whatever the umask.
pub fn lock_file(path: &Path, mode: u32) -> io::Result<File> {
    let file = match create_shared(path, mode) {
        // Another user's lock file may be read-only, which is enough to lock it on a local disk.
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
            File::options().read(true).write(true).open(path).or_else(|_| File::open(path))?
        }
        created => created?,
    };
    match file.lock() {
        Err(cause) if cause.kind() != ErrorKind::Unsupported => Err(cause),
        _ => Ok(file),
    }
}

/// Creates a file that other users of the cache must be able to write. Some file systems have no modes to set.
#[cfg_attr(not(unix), expect(unused_variables))]
pub fn create_shared(path: &Path, mode: u32) -> io::Result<File> {
    let file = File::create_new(path)?;
    #[cfg(unix)]
    let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode));
    Ok(file)
}

#[cfg(unix)]
pub fn symlink(target: &str, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

/// Most Windows accounts may not make symbolic links.
#[cfg(not(unix))]
pub fn symlink(_target: &str, _link: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

pub fn create_parent(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(Error::io(folder))
}
