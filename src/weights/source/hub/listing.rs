//! Lists and deletes the models in the hub cache.
//!
//! A repository may hold several models: its revisions, its GGUF files, and an unfinished download. Each is described by
//! the set of files that it needs. Its size is theirs, and deleting it deletes those that no other model needs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::cache::{Cache, Snapshot};
use super::names::{Hash, ModelId, Revision};
use super::shared_blobs::SharedBlob;
use super::{Address, Hub, HubFiles, gguf};
use crate::weights::checkpoint::TEXT_FILES;
use crate::weights::container::gguf::choice::is_gguf_name;
use crate::weights::container::gguf::parts::part_names;
use crate::{Error, Result};

/// A model in the cache, which any client may have put there.
pub struct CachedModel {
    /// The name that opens it, with any revision and GGUF tag.
    pub id: String,
    /// This is the snapshot's folder, a GGUF model's first file, or an unfinished download's repository.
    pub path: PathBuf,
    /// The size of its files, with those in the shared blob store.
    pub bytes: u64,
    /// The part of `bytes` that other models need too.
    pub shared_bytes: u64,
    pub modified: SystemTime,
    /// Whether it has a config and all of its safetensors weights, or all of its GGUF files.
    pub is_complete: bool,
    files: Files,
}

type Files = BTreeSet<PathBuf>;

/// One repository's folder in the cache.
struct Repository<'a> {
    id: ModelId,
    cache: Cache<'a>,
    models: Vec<CachedModel>,
    /// The files in formats that only other programs read. They are neither listed nor deleted.
    foreign_files: Files,
}

impl Hub {
    /// Lists the cached models, except those in other formats, which would pass for unfinished downloads.
    pub fn cached_models(&self) -> Vec<CachedModel> {
        let id_of = |folder: PathBuf| {
            ModelId::parse(&folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/")).ok()
        };
        let repositories: Vec<_> = entries(&self.settings.cache).filter_map(id_of).map(|id| self.scan(id)).collect();
        let mut users: BTreeMap<PathBuf, usize> = BTreeMap::new();
        for file in repositories.iter().flat_map(|repository| repository.needed_files()) {
            *users.entry(file.clone()).or_default() += 1;
        }
        let mut models: Vec<_> = repositories.into_iter().flat_map(|repository| repository.models).collect();
        for model in &mut models {
            // Links are not followed, so each file counts once.
            for (file, metadata) in model.files.iter().filter_map(|file| Some((file, file.symlink_metadata().ok()?))) {
                let bytes = if metadata.is_file() { metadata.len() } else { 0 };
                model.bytes += bytes;
                model.shared_bytes += if users[file] > 1 { bytes } else { 0 };
                model.modified = model.modified.max(metadata.modified().unwrap_or(model.modified));
            }
        }
        models
    }

    /// Deletes the model that [`cached_models`](Self::cached_models) lists as `id`, but for the files that others need.
    pub fn delete(&self, id: &str) -> Result<()> {
        let mut repository = self.scan(self.address(id)?.id);
        let index = repository.models.iter().position(|model| model.id == id);
        let index = index.ok_or_else(|| Error::request(format!("{id} is no longer in the cache")))?;
        let mut doomed = repository.models.remove(index).files;
        for file in repository.needed_files() {
            doomed.remove(file);
        }
        let _locks = repository.lock_partial_files(&doomed)?;

        let folder = repository.cache.folder();
        let shared_blobs: Vec<_> = doomed.iter().filter_map(|file| repository.shared_blob(file)).collect();
        // In reverse order the snapshots go before the blobs, so that an interruption leaves no broken link.
        for file in doomed.iter().rev().filter(|file| file.starts_with(&folder)) {
            fs::remove_file(file).map_err(Error::io(file))?;
        }
        repository.tidy()?;
        for blob in shared_blobs {
            if let Err(cause) = blob.delete_if_unused() {
                log::warn!("{} stays in the cache, as other models may use it: {cause}", blob.path().display());
            }
        }
        Ok(())
    }

    fn scan(&self, id: ModelId) -> Repository<'_> {
        let cache = Cache::new(&self.settings, &id, &Revision::main());
        let mut repository = Repository { id, cache, models: Vec::new(), foreign_files: Files::new() };
        repository.models = repository.complete_models();
        repository.assign_the_rest();
        repository
    }
}

impl Repository<'_> {
    fn needed_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.models.iter().flat_map(|model| &model.files).chain(&self.foreign_files)
    }

    /// Lists the branches and tags, and then the commits that none of them names, each with its snapshot.
    fn revisions(&self) -> Vec<(Revision, Snapshot<'_>)> {
        let refs = self.cache.folder().join("refs");
        let read = |file: PathBuf| {
            let name = file.strip_prefix(&refs).ok()?.to_str()?.replace('\\', "/");
            Some((Revision::parse(&name).ok()?, Hash::parse(&fs::read_to_string(&file).ok()?)?))
        };
        let mut revisions: Vec<_> = files_within(&refs).into_iter().filter_map(read).collect();
        for folder in entries(&self.cache.folder().join("snapshots")) {
            if let Some(commit) = folder.file_name().and_then(|name| Hash::parse(name.to_str()?))
                && !revisions.iter().any(|(_, named)| *named == commit)
            {
                revisions.push((Revision::of_commit(&commit), commit));
            }
        }
        revisions.into_iter().map(|(revision, commit)| (revision, self.cache.snapshot(commit))).collect()
    }

    fn complete_models(&self) -> Vec<CachedModel> {
        let has_main = self.cache.main().is_some_and(|snapshot| snapshot.is_usable(HubFiles::All));
        let mut models = Vec::new();
        for (revision, snapshot) in self.revisions() {
            let folder = snapshot.folder();
            let contents = files_within(&folder);
            let mut records = self.records_of(&snapshot);
            records.push(self.cache.folder().join("refs").join(revision.as_str()));
            records.retain(|file| file.exists());
            let model = |tag, path, files: Vec<PathBuf>| {
                let address = Address { id: self.id.clone(), revision: revision.clone(), tag };
                CachedModel::new(address, path, true, self.with_blobs(files.into_iter().chain(records.clone())))
            };
            for file in gguf::cached_models(&snapshot) {
                let parts = part_names(&file.file).into_iter().map(|part| folder.join(part));
                let text_files = contents.iter().filter(|file| is_text_file(file)).cloned();
                models.push(model(Some(file.tag), folder.join(&file.file), parts.chain(text_files).collect()));
            }
            // A commit that the main branch has moved on from counts with the main branch.
            let is_outdated = has_main && revision.commit().is_some() && !snapshot.pin().exists();
            if !is_outdated && snapshot.is_usable(HubFiles::All) {
                let files = contents.iter().filter(|file| !is_gguf_name(&file.to_string_lossy())).cloned();
                models.push(model(None, folder.clone(), files.collect()));
            }
        }
        models
    }

    /// Gives the files that no complete model needs to the main one, or else makes an unfinished download of them.
    fn assign_the_rest(&mut self) {
        let folder = self.cache.folder();
        let needed: BTreeSet<&PathBuf> = self.needed_files().collect();
        let mut rest = self.with_blobs(files_within(&folder).into_iter().filter(|file| !needed.contains(file)));
        let [snapshots, blobs] = ["snapshots", "blobs"].map(|name| folder.join(name));
        let name = self.id.to_string();
        if let Some(main) = self.models.iter_mut().find(|model| model.id == name) {
            main.files.append(&mut rest);
        } else if rest.iter().any(|file| file.starts_with(&snapshots) && !is_our_format(file)) {
            rest.extend(files_within(&folder.join("refs")));
            self.foreign_files = rest;
        } else if self.models.is_empty() || rest.iter().any(|it| it.starts_with(&snapshots) || it.starts_with(&blobs)) {
            let revisions = self.revisions().into_iter().map(|(revision, _)| revision).collect::<Vec<_>>();
            let revision = match &revisions[..] {
                [only] if self.models.is_empty() => only.clone(),
                _ => Revision::main(),
            };
            // The next attempt goes on at the same commit.
            rest.extend(Some(folder.join("refs").join(revision.as_str())).filter(|file| file.is_file()));
            let address = Address { id: self.id.clone(), revision, tag: None };
            self.models.push(CachedModel::new(address, folder, false, rest));
        } else {
            self.models.iter_mut().for_each(|model| model.files.extend(rest.iter().cloned()));
        }
    }

    /// Lists the files in which clients have noted something about a commit.
    fn records_of(&self, snapshot: &Snapshot) -> Vec<PathBuf> {
        let (folder, commit) = (self.cache.folder(), snapshot.commit.as_str());
        let listings = ["trees", ".gguf_files"].map(|name| folder.join(name).join(format!("{commit}.json")));
        files_within(&folder.join(".no_exist").join(commit))
            .into_iter()
            .chain(listings)
            .chain([snapshot.pin()])
            .collect()
    }

    /// Adds the blobs that `files` link to, and the entries of the shared blob store that those link to.
    fn with_blobs(&self, files: impl IntoIterator<Item = PathBuf>) -> Files {
        let mut files = Files::from_iter(files);
        let blob_of =
            |link: &PathBuf| Some(self.cache.folder().join("blobs").join(fs::read_link(link).ok()?.file_name()?));
        let blobs: Vec<_> = files.iter().filter_map(blob_of).filter(|blob| blob.symlink_metadata().is_ok()).collect();
        files.extend(blobs);
        let shared: Vec<_> = files.iter().filter_map(|file| Some(self.shared_blob(file)?.path())).collect();
        files.extend(shared);
        files
    }

    fn shared_blob(&self, file: &Path) -> Option<SharedBlob> {
        SharedBlob::linked_from(&self.cache.settings.cache, file)
    }

    /// Takes the locks of the partial files among `files`, and fails if a download holds one.
    fn lock_partial_files(&self, files: &Files) -> Result<Vec<File>> {
        let partial = files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "incomplete"));
        let blobs: BTreeSet<&str> = partial.filter_map(|file| file.file_name()?.to_str()?.split('.').next()).collect();
        let lock = |file: File| match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                Err(Error::request(format!("{} is being downloaded; stop that first", self.id)))
            }
            _ => Ok(file),
        };
        blobs.into_iter().filter_map(|blob| File::open(self.cache.lock_path(blob)).ok()).map(lock).collect()
    }

    /// Removes what has become empty. huggingface_hub calls a repository corrupted if it has no `snapshots`, or a ref
    /// without its snapshot.
    fn tidy(&self) -> Result<()> {
        let folder = self.cache.folder();
        if self.models.is_empty() && self.foreign_files.is_empty() {
            return fs::remove_dir_all(&folder).map_err(Error::io(folder));
        }
        let is_resumable = self.models.iter().any(|model| !model.is_complete);
        for (revision, snapshot) in self.revisions() {
            let is_kept = is_resumable && revision.commit().is_none();
            if !is_kept && files_within(&snapshot.folder()).is_empty() {
                let _ = fs::remove_file(folder.join("refs").join(revision.as_str()));
                let _ = fs::remove_dir_all(snapshot.folder());
            }
        }
        Ok(())
    }
}

impl CachedModel {
    fn new(address: Address, path: PathBuf, is_complete: bool, files: Files) -> Self {
        let (id, modified) = (address.to_string(), SystemTime::UNIX_EPOCH);
        Self { id, path, bytes: 0, shared_bytes: 0, modified, is_complete, files }
    }
}

fn is_text_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "json" || extension == "jinja")
        || TEXT_FILES.iter().any(|file| path.ends_with(file))
}

/// Whether this client fetches files of this kind.
fn is_our_format(path: &Path) -> bool {
    is_text_file(path) || path.extension().is_some_and(|extension| extension == "safetensors" || extension == "gguf")
}

/// Lists the files and the links in `folder`, at any depth.
pub fn files_within(folder: &Path) -> Vec<PathBuf> {
    let within = |path: PathBuf| if path.is_dir() && !path.is_symlink() { files_within(&path) } else { vec![path] };
    entries(folder).flat_map(within).collect()
}

/// Lists what is in `folder`, which need not exist.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
