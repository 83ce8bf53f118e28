//! The models on this computer: downloads in the hub's cache, quantised copies, and other apps' GGUF files.

mod copies;
mod other_apps;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, SystemTime};

use copies::Copies;
pub use other_apps::{OtherApps, ollama_name, weights_path};

#[cfg(feature = "desktop")]
use super::search::{self, Found};
use super::source::ModelSource;
use crate::weights::{Hub, files_within};
use crate::{Checkpoint, Error, HubFiles, Progress, Quant, Result};

/// Returns the folder of the programs' own files. The quantised copies are in its `models`.
pub fn data_folder() -> Result<PathBuf> {
    let chosen = std::env::var_os("WARPWEFT_DATA").filter(|path| !path.is_empty()).map(PathBuf::from);
    let folder = chosen.or_else(|| Some(dirs::data_local_dir()?.join("warpweft")));
    folder.ok_or_else(|| Error::request("there is no home folder to save in; set WARPWEFT_DATA"))
}

/// The models on this computer. Every method may block on the disk or the network.
pub struct Store {
    hub: RwLock<Hub>,
    copies: Copies,
    other_apps: OtherApps,
}

/// A model, or a part of one, that takes room on the disk.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredModel {
    /// The name that [`Store::resolve`] takes for it.
    pub name: String,
    /// The model itself or, for a copy, the one that it was made from.
    pub source: ModelSource,
    pub kind: StoredKind,
    pub bytes: u64,
    /// The part of `bytes` that other models need too, and that deleting this one does not free.
    pub shared_bytes: u64,
    pub modified: SystemTime,
    /// Its folder, or its first GGUF file.
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StoredKind {
    Download,
    UnfinishedDownload,
    Copy {
        quant: Quant,
        /// The copy as a model of its own.
        itself: ModelSource,
    },
    /// A copy that this release cannot read, and the reason.
    UnreadableCopy(String),
    /// A GGUF file of the app with this name. It is only ever read.
    OtherApp(&'static str),
}

impl StoredModel {
    /// Describes a model that has `files` to itself.
    fn of_files(name: String, source: ModelSource, kind: StoredKind, path: PathBuf, files: &[PathBuf]) -> Self {
        let files: Vec<_> = files.iter().filter_map(|file| file.metadata().ok()).collect();
        let modified = files.iter().filter_map(|file| file.modified().ok()).max().unwrap_or(SystemTime::UNIX_EPOCH);
        Self { name, source, kind, bytes: files.iter().map(|file| file.len()).sum(), shared_bytes: 0, modified, path }
    }

    /// Returns what to open to load it, unless it is unfinished or unreadable.
    pub fn loadable(&self) -> Option<&ModelSource> {
        match &self.kind {
            StoredKind::Download | StoredKind::OtherApp(_) => Some(&self.source),
            StoredKind::Copy { itself, .. } => Some(itself),
            StoredKind::UnfinishedDownload | StoredKind::UnreadableCopy(_) => None,
        }
    }

    /// Fails if it belongs to another app.
    pub fn check_deletable(&self) -> Result<()> {
        let StoredKind::OtherApp(app) = self.kind else { return Ok(()) };
        Err(Error::request(format!("{} belongs to {app}, whose files are never changed; delete it there", self.name)))
    }

    /// Whether `source` loads from this in the format `wanted`, with no download.
    #[cfg(feature = "desktop")]
    pub fn provides(&self, source: &ModelSource, wanted: Quant) -> bool {
        let is_wanted_copy = matches!(self.kind, StoredKind::Copy { quant, .. } if quant == wanted);
        self.loadable() == Some(source) || (is_wanted_copy && self.source == *source)
    }
}

impl Store {
    /// Finds the hub's cache, the data folder and the other apps where the environment variables say.
    #[cfg(feature = "cli")]
    pub fn from_environment() -> Result<Self> {
        let hub = Hub::from_environment()?;
        // A service may have been given a cache and no home.
        let data = data_folder().unwrap_or_else(|_| hub.cache_folder().with_file_name("warpweft"));
        Ok(Self::new(hub, &data.join("models")).with_other_apps(OtherApps::from_environment()))
    }

    /// Makes a store that looks into no other app's folders.
    pub fn new(hub: Hub, copies_folder: &Path) -> Self {
        Self { hub: hub.into(), copies: Copies(copies_folder.into()), other_apps: OtherApps::default() }
    }

    pub fn with_other_apps(self, other_apps: OtherApps) -> Self {
        Self { other_apps, ..self }
    }

    /// Returns the hub, with the token that it has now.
    pub fn hub(&self) -> Hub {
        self.hub.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Lists all that is stored, sorted by name. It also deletes any copy that a crash left unfinished.
    pub fn list(&self) -> Result<Vec<StoredModel>> {
        self.copies.clear_abandoned_drafts();
        let downloads = self.hub().cached_models().into_iter().map(|download| StoredModel {
            source: ModelSource::Hub(download.id.clone()),
            name: download.id,
            kind: if download.is_complete { StoredKind::Download } else { StoredKind::UnfinishedDownload },
            bytes: download.bytes,
            shared_bytes: download.shared_bytes,
            modified: download.modified,
            path: download.path,
        });
        let mut list: Vec<_> = downloads.chain(self.list_copies()?).chain(self.other_apps.list()).collect();
        list.sort_by_cached_key(|model| model.name.to_lowercase());
        Ok(list)
    }

    fn list_copies(&self) -> Result<Vec<StoredModel>> {
        let mut list = Vec::new();
        for (folder, copy) in self.copies.list() {
            let (name, source, kind) = match copy {
                Ok(copy) => {
                    let (quant, itself) = (copy.origin.quant, ModelSource::folder(&copy.checkpoint_folder())?);
                    (copy.name(), copy.origin.source, StoredKind::Copy { quant, itself })
                }
                Err(error) => {
                    let source = ModelSource::folder(&folder)?;
                    (source.location().into(), source, StoredKind::UnreadableCopy(error.to_string()))
                }
            };
            list.push(StoredModel::of_files(name, source, kind, folder.clone(), &files_within(&folder)));
        }
        Ok(list)
    }

    /// Finds the model that a user means, with no request. `name` is tried as a path, as the name of a copy or of another
    /// app's model, as a short name of the catalogue, as a hub id or address, and as a download's id without its owner.
    pub fn resolve(&self, name: &str) -> Option<ModelSource> {
        if Path::new(name).exists() {
            return ModelSource::resolve(name);
        }
        let copies = self.list_copies().unwrap_or_default();
        if let Some(copy) = copies.iter().find(|copy| copy.name == name) {
            return copy.loadable().cloned();
        }
        if let Some((original, quant)) = copies::split_name(name) {
            let original = self.resolve(original)?.absolute().ok()?;
            let is_wanted =
                |copy: &&StoredModel| matches!(copy.kind, StoredKind::Copy { quant: own, .. } if own == quant);
            return copies.iter().filter(is_wanted).find(|copy| copy.source == original)?.loadable().cloned();
        }
        if let Some(model) = self.other_apps.find(name) {
            return Some(model.source);
        }
        let hub = self.hub();
        match ModelSource::resolve(name) {
            // A bad id stays as it is, so that opening it says what is wrong.
            Some(ModelSource::Hub(id)) => Some(ModelSource::Hub(hub.address(&id).map_or(id, |it| it.to_string()))),
            _ => {
                let has_name = |id: &String| id.split_once('/').is_some_and(|(_, own)| own.eq_ignore_ascii_case(name));
                let mut ids = hub.cached_models().into_iter().map(|model| model.id).filter(has_name);
                ids.next().filter(|_| ids.next().is_none()).map(ModelSource::Hub)
            }
        }
    }

    /// Opens a model, and downloads those of its `files` that are missing. While the hub's rate limit holds that up,
    /// `on_rate_limit` is called every second with the time that is left.
    pub async fn open(
        &self,
        source: &ModelSource,
        files: HubFiles,
        progress: &mut dyn FnMut(Progress),
        on_rate_limit: &dyn Fn(Duration),
    ) -> Result<Checkpoint> {
        match source {
            ModelSource::Hub(id) => self.hub().open(id, files, progress, on_rate_limit),
            ModelSource::Folder(path) => {
                let checkpoint = Checkpoint::open(weights_path(Path::new(path))).await?;
                Ok(checkpoint.named(source.full_name()))
            }
        }
    }

    /// Opens a listed model, and never makes a request.
    #[cfg(feature = "cli")]
    pub async fn open_stored(&self, model: &StoredModel) -> Result<Checkpoint> {
        let checkpoint = match model.loadable() {
            Some(ModelSource::Hub(id)) => self.hub().offline().open(id, HubFiles::All, &mut |_| {}, &|_| {})?,
            Some(folder) => self.open(folder, HubFiles::All, &mut |_| {}, &|_| {}).await?,
            None => return Err(Error::request(format!("{} is unfinished or unreadable", model.name))),
        };
        Ok(checkpoint.named(&model.name))
    }

    /// Opens the copy of `source` in the format `quant`, if there is one that is up to date.
    pub async fn open_copy(&self, source: &ModelSource, quant: Quant) -> Result<Option<Checkpoint>> {
        let Some(copy) = self.copies.find(&source.absolute()?, quant, &self.hub())? else { return Ok(None) };
        Ok(Some(Checkpoint::open(copy.checkpoint_folder()).await?.named(copy.name())))
    }

    /// Returns the checkpoint from which to load `source` in the format `quant`: a copy if there is one or if
    /// `keeps_copy` asks to make one, and else the original.
    pub async fn fetch(
        &self,
        source: &ModelSource,
        quant: Quant,
        keeps_copy: bool,
        progress: &mut dyn FnMut(Progress),
        on_rate_limit: &dyn Fn(Duration),
    ) -> Result<Checkpoint> {
        if let Some(copy) = self.open_copy(source, quant).await? {
            return Ok(copy);
        }
        let original = self.open(source, HubFiles::All, progress, on_rate_limit).await?;
        if quant == Quant::None || !keeps_copy {
            return Ok(original);
        }
        let copy = self.copies.make(&source.absolute()?, &original, quant, &self.hub(), progress).await?;
        Ok(Checkpoint::open(copy.checkpoint_folder()).await?.named(copy.name()))
    }

    /// Inspects a model, and fails unless it can chat. No weights are fetched, and nothing at all for the catalogue's.
    #[cfg(feature = "desktop")]
    pub async fn preview(&self, source: &ModelSource, options: &crate::EngineOptions) -> Result<crate::Inspection> {
        if let Some(entry) = source.entry() {
            return entry.inspect(options).await;
        }
        let checkpoint = self.open(source, HubFiles::Text, &mut |_| {}, &|_| {}).await?;
        let inspection = crate::inspect(&checkpoint, options).await?;
        crate::chat::Chat::load(&checkpoint).await?;
        Ok(inspection)
    }

    /// Deletes a download or a copy. It refuses another app's model, and a download that is running.
    pub fn delete(&self, model: &StoredModel) -> Result<()> {
        model.check_deletable()?;
        match model.kind {
            StoredKind::Copy { .. } | StoredKind::UnreadableCopy(_) => self.copies.delete(&model.path),
            _ => self.hub().delete(&model.name),
        }
    }

    /// Searches the hub for chat models of the families that can be run. The most downloaded come first.
    #[cfg(feature = "desktop")]
    pub fn search(&self, words: &str) -> Result<Vec<Found>> {
        search::read_answer(&self.hub().search(&search::request_path(words))?)
    }

    #[cfg(feature = "desktop")]
    pub fn has_token(&self) -> bool {
        self.hub().has_token()
    }

    /// Uses `token` for gated and private models from now on, and saves it. An empty one is forgotten.
    #[cfg(feature = "desktop")]
    pub fn set_token(&self, token: &str) -> Result<()> {
        self.hub.write().unwrap_or_else(PoisonError::into_inner).set_token(token)
    }
}
