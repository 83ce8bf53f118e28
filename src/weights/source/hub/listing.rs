//! Lists and deletes the models in the hub cache.

use std::fs;
use std::path::{Path, PathBuf};

use super::cache::Cache;
use super::names::ModelId;
use super::shared_blobs::SharedBlob;
use super::{Hub, HubFiles};
use crate::weights::checkpoint::TEXT_FILES;
use crate::{Error, Result};

/// A model in the cache, which any client may have put there.
pub struct CachedModel {
    pub id: String,
    pub folder: PathBuf,
    /// The size of the files that it has in the shared blob store, which are outside `folder`.
    pub shared_bytes: u64,
    /// Whether it has a config and all of its safetensors weights.
    pub is_complete: bool,
}

impl Hub {
    /// Lists the cached models, except those in other formats, which would pass for unfinished downloads.
    pub fn cached_models(&self) -> Vec<CachedModel> {
        entries(&self.settings.cache).filter_map(|folder| self.cached_model(folder)).collect()
    }

    /// Deletes every revision and partial file of the model, and the shared blobs that no other model uses.
    pub fn delete(&self, id: &str) -> Result<()> {
        let folder = Cache::new(&self.settings, &ModelId::parse(id)?).folder();
        let shared_blobs = self.shared_blobs(&folder);
        fs::remove_dir_all(&folder).map_err(Error::io(folder))?;
        for blob in shared_blobs {
            if let Err(cause) = blob.delete_if_unused() {
                log::warn!("{} stays in the cache, as other models may use it: {cause}", blob.path().display());
            }
        }
        Ok(())
    }

    fn cached_model(&self, folder: PathBuf) -> Option<CachedModel> {
        let id = ModelId::parse(&folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/")).ok()?;
        let cache = Cache::new(&self.settings, &id);
        let is_complete = cache.main().is_some_and(|snapshot| snapshot.is_usable(HubFiles::All));
        if !is_complete && has_other_formats(&folder.join("snapshots")) {
            return None;
        }
        let sizes = self.shared_blobs(&folder).into_iter().filter_map(|blob| Some(blob.path().metadata().ok()?.len()));
        Some(CachedModel { id: id.to_string(), shared_bytes: sizes.sum(), folder, is_complete })
    }

    fn shared_blobs(&self, model_folder: &Path) -> Vec<SharedBlob> {
        let blobs = entries(&model_folder.join("blobs"));
        blobs.filter_map(|blob| SharedBlob::linked_from(&self.settings.cache, &blob)).collect()
    }
}

/// Whether `folder` holds, at any depth, a kind of file that this client never fetches.
fn has_other_formats(folder: &Path) -> bool {
    entries(folder).any(|path| {
        if path.is_dir() && !path.is_symlink() {
            return has_other_formats(&path);
        }
        let has_extension = |extension: &str| path.extension().is_some_and(|own| own == extension);
        let is_ours = ["json", "jinja", "safetensors"].into_iter().any(has_extension)
            || TEXT_FILES.iter().any(|file| path.ends_with(file));
        !is_ours
    })
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
