//! The models on this computer: downloads in the hub's cache, and the app's quantised copies.

use std::fs;
use std::path::{Path, PathBuf};

use super::copies::Copies;
use super::plan::{Plan, engine_options};
use crate::chat::Chat;
use crate::runtime::source::ModelSource;
use crate::weights::Hub;
use crate::{Checkpoint, HubFiles, Inspection, Progress, Quant, Result, inspect};

/// Every method may block on the disk or the network.
pub struct Library {
    hub: Hub,
    copies: Copies,
}

/// Something that takes room on the disk.
#[derive(Clone, Debug, PartialEq)]
pub struct Kept {
    /// The model that it was downloaded or made from.
    pub source: ModelSource,
    pub kind: KeptKind,
    pub bytes: u64,
    /// Holds all of it.
    folder: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub enum KeptKind {
    Download,
    UnfinishedDownload,
    Copy {
        quant: Quant,
        /// The copy as a model of its own.
        itself: ModelSource,
    },
    /// With the reason.
    UnreadableCopy(String),
}

impl Kept {
    /// Whether `source` loads from this in `quant`, with no download.
    pub fn provides(&self, source: &ModelSource, wanted: Quant) -> bool {
        match &self.kind {
            KeptKind::Download => self.source == *source,
            KeptKind::Copy { quant, itself } => itself == source || (self.source == *source && *quant == wanted),
            _ => false,
        }
    }
}

impl Library {
    pub fn new(hub: Hub, copies_folder: &Path) -> Self {
        let copies = Copies(copies_folder.into());
        let leftovers = copies.drafts();
        std::thread::spawn(move || leftovers.iter().for_each(|draft| drop(fs::remove_dir_all(draft))));
        Self { hub, copies }
    }

    /// By name.
    pub fn list(&self) -> Result<Vec<Kept>> {
        let kept = |source, kind, folder: PathBuf| Kept { source, kind, bytes: bytes_in(&folder), folder };
        let mut list = Vec::new();
        for download in self.hub.cached_models() {
            let kind = if download.is_complete { KeptKind::Download } else { KeptKind::UnfinishedDownload };
            let bytes = bytes_in(&download.folder) + download.shared_bytes;
            list.push(Kept { source: ModelSource::Hub(download.id), kind, bytes, folder: download.folder });
        }
        for (folder, copy) in self.copies.list() {
            list.push(match copy {
                Ok(copy) => {
                    let itself = ModelSource::folder(&copy.checkpoint_folder())?;
                    kept(copy.origin.source, KeptKind::Copy { quant: copy.origin.quant, itself }, folder)
                }
                Err(error) => kept(ModelSource::folder(&folder)?, KeptKind::UnreadableCopy(error.to_string()), folder),
            });
        }
        list.sort_by_cached_key(|kept| (kept.source.name().to_lowercase(), kept.bytes));
        Ok(list)
    }

    pub fn delete(&self, kept: &Kept) -> Result<()> {
        match kept.kind {
            KeptKind::Download | KeptKind::UnfinishedDownload => self.hub.delete(kept.source.location()),
            KeptKind::Copy { .. } | KeptKind::UnreadableCopy(_) => self.copies.delete(&kept.folder),
        }
    }

    /// The model's shape, if it is one to chat with. No weights are fetched, and nothing at all for the catalogue's.
    pub async fn preview(&self, source: &ModelSource) -> Result<Inspection> {
        if let Some(entry) = source.entry() {
            return entry.inspect(&engine_options()).await;
        }
        let checkpoint = self.original(source, HubFiles::Text, &mut |_| {}).await?;
        let inspection = inspect(&checkpoint, &engine_options()).await?;
        Chat::load(&checkpoint).await?;
        Ok(inspection)
    }

    /// The files to load, once they are downloaded and quantised as far as `plan` needs.
    pub async fn fetch(&self, plan: &Plan, progress: &mut dyn FnMut(Progress)) -> Result<Checkpoint> {
        let Plan { source, quant, .. } = plan;
        let copy = match self.copies.find(source, *quant)? {
            Some(copy) => copy,
            None => {
                let original = self.original(source, HubFiles::All, progress).await?;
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
    ) -> Result<Checkpoint> {
        match source {
            ModelSource::Hub(id) => self.hub.open(id, files, progress, &|_| {}),
            ModelSource::Folder(path) => Checkpoint::open(path).await,
        }
    }
}

/// Links are not followed, so a cached file counts once.
fn bytes_in(folder: &Path) -> u64 {
    let bytes = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_in(&entry.path()),
        Ok(metadata) if metadata.is_file() => metadata.len(),
        _ => 0,
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(bytes).sum()
}
