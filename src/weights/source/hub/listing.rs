//! Lists and deletes the models in the hub cache.

use std::fs;
use std::path::{Path, PathBuf};

use super::cache::{Cache, Snapshot};
use super::gguf;
use super::names::{ModelId, Revision};
use super::shared_blobs::SharedBlob;
use super::{Hub, HubFiles};
use crate::weights::checkpoint::TEXT_FILES;
use crate::weights::container::gguf::parts::part_names;
use crate::{Error, Result};

/// A model in the cache, which any client may have put there.
pub struct CachedModel {
    /// The name that opens it, which for a GGUF model ends in its tag.
    pub id: String,
    /// This is the repository's folder, or a GGUF model's first file.
    pub folder: PathBuf,
    /// The size of its files that are not within `folder`: those in the shared blob store, or a GGUF model's parts.
    pub shared_bytes: u64,
    /// Whether it has a config and all of its safetensors weights, or all of its GGUF files.
    pub is_complete: bool,
}

impl Hub {
    /// Lists the cached models, except those in other formats, which would pass for unfinished downloads.
    pub fn cached_models(&self) -> Vec<CachedModel> {
        entries(&self.settings.cache).filter_map(|folder| self.models_in(folder)).flatten().collect()
    }

    /// Deletes every revision and partial file of the model, and the shared blobs that no other model uses.
    /// With a tag, it deletes only that GGUF model, unless the repository has nothing else in the cache.
    pub fn delete(&self, id: &str) -> Result<()> {
        let address = self.address(id)?;
        let cache = Cache::new(&self.settings, &address.id, &address.revision);
        let folder = cache.folder();
        let shared_blobs = self.shared_blobs(&folder);
        if let Some((tag, snapshot)) = address.tag.as_ref().zip(cache.main()) {
            let models = gguf::cached_models(&snapshot).into_iter().filter(|model| model.matches(tag));
            models.flat_map(|model| part_names(&model.file)).try_for_each(|part| delete_file(&snapshot, &part))?;
        }
        if address.tag.is_none() || files_within(&folder.join("snapshots")).is_empty() {
            fs::remove_dir_all(&folder).map_err(Error::io(folder))?;
        }
        for blob in shared_blobs {
            if let Err(cause) = blob.delete_if_unused() {
                log::warn!("{} stays in the cache, as other models may use it: {cause}", blob.path().display());
            }
        }
        Ok(())
    }

    fn models_in(&self, folder: PathBuf) -> Option<Vec<CachedModel>> {
        let id = ModelId::parse(&folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/")).ok()?;
        let cache = Cache::new(&self.settings, &id, &Revision::main());
        let is_complete = cache.main().is_some_and(|snapshot| snapshot.is_usable(HubFiles::All));
        let mut models = Vec::new();
        if let Some(snapshot) = cache.main() {
            models.extend(gguf::cached_models(&snapshot).into_iter().map(|model| CachedModel {
                id: format!("{id}:{}", model.tag),
                folder: snapshot.folder().join(model.file),
                shared_bytes: model.bytes,
                is_complete: true,
            }));
        }
        if !is_complete && (!models.is_empty() || has_other_formats(&folder.join("snapshots"))) {
            return Some(models);
        }
        let sizes = self.shared_blobs(&folder).into_iter().filter_map(|blob| Some(blob.path().metadata().ok()?.len()));
        models.push(CachedModel { id: id.to_string(), shared_bytes: sizes.sum(), folder, is_complete });
        Some(models)
    }

    fn shared_blobs(&self, model_folder: &Path) -> Vec<SharedBlob> {
        let blobs = entries(&model_folder.join("blobs"));
        blobs.filter_map(|blob| SharedBlob::linked_from(&self.settings.cache, &blob)).collect()
    }
}

/// Deletes a file of a snapshot, and its blob unless another file links to that.
fn delete_file(snapshot: &Snapshot, file: &str) -> Result<()> {
    let (path, repository) = (snapshot.folder().join(file), snapshot.cache.folder());
    let blob_of = |link: &Path| Some(fs::read_link(link).ok()?.file_name()?.to_owned());
    let blob = blob_of(&path);
    fs::remove_file(&path).map_err(Error::io(&path))?;
    let is_used = files_within(&repository.join("snapshots")).iter().any(|other| blob_of(other) == blob);
    match blob.filter(|_| !is_used).map(|name| repository.join("blobs").join(name)) {
        Some(blob) => fs::remove_file(&blob).map_err(Error::io(blob)),
        None => Ok(()),
    }
}

/// Whether `folder` holds, at any depth, a kind of file that this client never fetches.
fn has_other_formats(folder: &Path) -> bool {
    let is_ours = |path: &PathBuf| {
        let has_extension = |extension: &str| path.extension().is_some_and(|own| own == extension);
        ["json", "jinja", "safetensors", "gguf"].into_iter().any(has_extension)
            || TEXT_FILES.iter().any(|file| path.ends_with(file))
    };
    !files_within(folder).iter().all(is_ours)
}

/// Lists the files and the links in `folder`, at any depth.
fn files_within(folder: &Path) -> Vec<PathBuf> {
    let within = |path: PathBuf| if path.is_dir() && !path.is_symlink() { files_within(&path) } else { vec![path] };
    entries(folder).flat_map(within).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
