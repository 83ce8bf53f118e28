//! The models on this computer: downloads in the hub's cache, and the app's quantised copies.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::copies::Copies;
use super::plan::{Plan, engine_options};
use crate::chat::Chat;
use crate::runtime::source::ModelSource;
use crate::weights::Hub;
use crate::{Checkpoint, HubFiles, Inspection, Progress, Quant, Result, inspect};

/// The models on this computer. Every method may block on the disk or the network.
pub struct Library {
    hub: Hub,
    copies: Copies,
}

/// A download or a quantised copy that takes room on the disk.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredModel {
    /// The model that it was downloaded or made from.
    pub source: ModelSource,
    pub kind: StoredKind,
    pub bytes: u64,
    /// The folder that holds its files.
    folder: PathBuf,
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
}

impl StoredModel {
    /// Whether `source` loads from this in `quant`, with no download.
    pub fn provides(&self, source: &ModelSource, wanted: Quant) -> bool {
        match &self.kind {
            StoredKind::Download => self.source == *source,
            StoredKind::Copy { quant, itself } => itself == source || (self.source == *source && *quant == wanted),
            _ => false,
        }
    }
}

impl Library {
    pub fn new(hub: Hub, copies_folder: &Path) -> Self {
        let copies = Copies(copies_folder.into());
        let leftovers = copies.drafts();
        std::thread::spawn(move || {
            for draft in leftovers {
                let _ = fs::remove_dir_all(draft);
            }
        });
        Self { hub, copies }
    }

    /// Lists the downloads and the copies, sorted by name.
    pub fn list(&self) -> Result<Vec<StoredModel>> {
        let kept = |source, kind, folder: PathBuf| StoredModel { source, kind, bytes: bytes_in(&folder), folder };
        let mut list = Vec::new();
        for download in self.hub.cached_models() {
            let kind = if download.is_complete { StoredKind::Download } else { StoredKind::UnfinishedDownload };
            let bytes = bytes_in(&download.folder) + download.shared_bytes;
            list.push(StoredModel { source: ModelSource::Hub(download.id), kind, bytes, folder: download.folder });
        }
        for (folder, copy) in self.copies.list() {
            list.push(match copy {
                Ok(copy) => {
                    let itself = ModelSource::folder(&copy.checkpoint_folder())?;
                    kept(copy.origin.source, StoredKind::Copy { quant: copy.origin.quant, itself }, folder)
                }
                Err(error) => {
                    kept(ModelSource::folder(&folder)?, StoredKind::UnreadableCopy(error.to_string()), folder)
                }
            });
        }
        list.sort_by_cached_key(|kept| (kept.source.name().to_lowercase(), kept.bytes));
        Ok(list)
    }

    pub fn delete(&self, kept: &StoredModel) -> Result<()> {
        match kept.kind {
            StoredKind::Download | StoredKind::UnfinishedDownload => self.hub.delete(kept.source.location()),
            StoredKind::Copy { .. } | StoredKind::UnreadableCopy(_) => self.copies.delete(&kept.folder),
        }
    }

    /// Inspects a model, and fails unless it can chat. No weights are fetched, and nothing at all for the catalogue's.
    pub async fn preview(&self, source: &ModelSource) -> Result<Inspection> {
        if let Some(entry) = source.entry() {
            return entry.inspect(&engine_options()).await;
        }
        let checkpoint = self.original(source, HubFiles::Text, &mut |_| {}, &|_| {}).await?;
        let inspection = inspect(&checkpoint, &engine_options()).await?;
        Chat::load(&checkpoint).await?;
        Ok(inspection)
    }

    /// Returns the checkpoint to load, once it is downloaded and quantised as far as `plan` needs.
    pub async fn fetch(
        &self,
        plan: &Plan,
        progress: &mut dyn FnMut(Progress),
        on_rate_limit: &dyn Fn(Duration),
    ) -> Result<Checkpoint> {
        let Plan { source, quant, .. } = plan;
        let copy = match self.copies.find(source, *quant)? {
            Some(copy) => copy,
            None => {
                let original = self.original(source, HubFiles::All, progress, on_rate_limit).await?;
                if *quant == Quant::None || !plan.keeps_copy {
                    return Ok(original);
                }
                self.copies.make(source, &original, *quant, progress).await?
            }
        };
        Checkpoint::open(copy.checkpoint_folder()).await
    }

    async fn original(
        &self,
        source: &ModelSource,
        files: HubFiles,
        progress: &mut dyn FnMut(Progress),
        on_rate_limit: &dyn Fn(Duration),
    ) -> Result<Checkpoint> {
        match source {
            ModelSource::Hub(id) => self.hub.open(id, files, progress, on_rate_limit),
            ModelSource::Folder(path) => Checkpoint::open(path).await,
        }
    }
}

/// Sums the sizes of a folder's files. Links are not followed, so a cached file counts once.
fn bytes_in(folder: &Path) -> u64 {
    let bytes = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_in(&entry.path()),
        Ok(metadata) if metadata.is_file() => metadata.len(),
        _ => 0,
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(bytes).sum()
}
