//! The hub's cache as a whole, for a program that lists and deletes what was downloaded.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use super::cache::Cache;
use super::names::ModelId;
use super::settings::Settings;
use super::{HubFiles, is_usable, open};
use crate::{Checkpoint, Error, Progress, Result};

pub struct Hub(Settings);

/// A model in the cache, which any client may have put there.
pub struct Download {
    pub id: String,
    pub folder: PathBuf,
    /// Whether it has a config and all of its safetensors weights.
    pub is_complete: bool,
}

impl Hub {
    /// `variable` gives the values of the `HF_*` environment variables.
    pub fn new(variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        Settings::new(variable).map(Self)
    }

    /// As [`Checkpoint::from_hub`].
    pub fn open(&self, id: &str, files: HubFiles, progress: &mut dyn FnMut(Progress)) -> Result<Checkpoint> {
        open(&self.0, id, files, progress)
    }

    /// Without those in other formats, which would pass for unfinished.
    pub fn downloads(&self) -> Vec<Download> {
        let download = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let id = ModelId::parse(&name.strip_prefix("models--")?.replace("--", "/")).ok()?;
            let is_complete = Cache::new(&self.0.cache, &id).main().is_some_and(|it| is_usable(&it, HubFiles::All));
            let folder = entry.path();
            (is_complete || !has_other_files(&folder)).then(|| Download { id: id.to_string(), folder, is_complete })
        };
        entries(&self.0.cache).filter_map(download).collect()
    }

    /// Every revision and partial file of the model.
    pub fn delete(&self, id: &str) -> Result<()> {
        let folder = self.0.cache.join(ModelId::parse(id)?.folder_name());
        fs::remove_dir_all(&folder).map_err(Error::io(folder))
    }
}

/// Whether a snapshot has a kind of file that this client never fetches.
fn has_other_files(model: &Path) -> bool {
    let is_ours =
        |file: PathBuf| file.extension().is_some_and(|it| it == "json" || it == "jinja" || it == "safetensors");
    entries(&model.join("snapshots")).flat_map(|snapshot| entries(&snapshot.path())).any(|file| !is_ours(file.path()))
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}
