//! Quantised copies, which load quickly and do not need their originals.
//!
//! ```text
//! KEY/origin.json      what it is a copy of
//! KEY/NAME-q8/         a checkpoint, as `warpweft quantize` writes it
//! .draft-…/            one that is being written
//! ```

use std::fs;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::plan::quant_name;
use crate::desktop::storage::versioned::{self, Versioned};
use crate::runtime::source::ModelSource;
use crate::{Checkpoint, Error, Progress, Quant, Result, atomic};

const ORIGIN_FILE: &str = "origin.json";
const DRAFT_PREFIX: &str = ".draft-";
const SHARD_BYTES: u64 = 2_000_000_000;

pub struct Copies(pub PathBuf);

pub struct QuantisedCopy {
    /// The folder that holds the checkpoint and its origin file.
    pub folder: PathBuf,
    pub origin: Origin,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    pub source: ModelSource,
    #[serde(with = "quant_name")]
    pub quant: Quant,
    /// The original's [`fingerprint`], since a folder may be trained or edited afterwards.
    fingerprint: Option<String>,
}

impl Versioned for Origin {
    const VERSION: u64 = 1;
}

impl QuantisedCopy {
    fn read(folder: PathBuf) -> Result<Self> {
        Ok(Self { origin: versioned::read(&folder.join(ORIGIN_FILE))?, folder })
    }

    pub fn checkpoint_folder(&self) -> PathBuf {
        let name = Path::new(self.origin.source.location()).file_name().unwrap_or_default();
        self.folder.join(format!("{}-{}", name.display(), self.origin.quant))
    }

    /// Whether the copy may be used, which it may not if the original is still there and has changed.
    pub fn is_current(&self) -> bool {
        fingerprint(&self.origin.source).is_none_or(|now| Some(now) == self.origin.fingerprint)
    }
}

impl Copies {
    /// Returns each copy's folder, with the copy or the reason why it cannot be read.
    pub fn list(&self) -> Vec<(PathBuf, Result<QuantisedCopy>)> {
        let finished = self.folders().filter(|folder| !is_draft(folder));
        finished.map(|folder| (folder.clone(), QuantisedCopy::read(folder))).collect()
    }

    /// Finds an up-to-date copy. It fails if there is one that this release cannot read, which must then not be replaced.
    pub fn find(&self, source: &ModelSource, quant: Quant) -> Result<Option<QuantisedCopy>> {
        let folder = self.folder_for(source, quant);
        if !folder.exists() {
            return Ok(None);
        }
        let copy = QuantisedCopy::read(folder)?;
        Ok(copy.is_current().then_some(copy))
    }

    /// Writes a copy, which appears whole or not at all, and takes the place of one that is out of date.
    pub async fn make(
        &self,
        source: &ModelSource,
        original: &Checkpoint,
        quant: Quant,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<QuantisedCopy> {
        let draft = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempdir_in(&self.0).map_err(Error::io(&self.0))?;
        let origin = Origin { source: source.clone(), quant, fingerprint: fingerprint(source) };
        let copy = QuantisedCopy { folder: draft.path().into(), origin };
        crate::quantize(original, quant, &copy.checkpoint_folder(), SHARD_BYTES, progress).await?;
        atomic::write_private(&copy.folder.join(ORIGIN_FILE), versioned::encode(&copy.origin))?;

        let folder = self.folder_for(source, quant);
        if folder.exists() {
            self.delete(&folder)?;
        }
        fs::rename(&copy.folder, &folder).map_err(Error::io(&folder))?;
        Ok(QuantisedCopy { folder, ..copy })
    }

    /// Deletes a copy. It first becomes a draft, so that a crash leaves no half of it in the list.
    pub fn delete(&self, folder: &Path) -> Result<()> {
        let doomed = self.0.join(format!("{DRAFT_PREFIX}{}", folder.file_name().unwrap_or_default().display()));
        fs::rename(folder, &doomed).and_then(|()| fs::remove_dir_all(doomed)).map_err(Error::io(folder))
    }

    /// Lists the drafts. Before any copy is made, they are what a crash left.
    pub fn drafts(&self) -> Vec<PathBuf> {
        self.folders().filter(|folder| is_draft(folder)).collect()
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path()).filter(|path| path.is_dir())
    }

    fn folder_for(&self, source: &ModelSource, quant: Quant) -> PathBuf {
        self.0.join(format!("{:.16x}-{quant}", Sha256::digest(source.location())))
    }
}

fn is_draft(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DRAFT_PREFIX))
}

/// Hashes the names, sizes and times of a folder's model files, or of a GGUF file. It gives `None` if the weights are gone, and for the
/// hub, whose cached files never change.
fn fingerprint(source: &ModelSource) -> Option<String> {
    let ModelSource::Folder(folder) = source else { return None };
    let describe = |path: PathBuf| {
        let metadata = path.metadata().ok()?;
        let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
        Some((path.file_name()?.to_str()?.to_owned(), metadata.len(), modified.as_nanos()))
    };
    let mut files: Vec<_> = match fs::read_dir(folder) {
        Ok(entries) => entries.flatten().filter_map(|entry| describe(entry.path())).collect(),
        Err(_) => vec![describe(folder.into())?],
    };
    // GGUF files count only where there are no safetensors, as in loading.
    let weights = if files.iter().any(|(name, ..)| name.ends_with(".safetensors")) { ".safetensors" } else { ".gguf" };
    files.retain(|(name, ..)| [weights, ".json", ".jinja"].iter().any(|extension| name.ends_with(extension)));
    files.sort();
    let lines: Vec<_> = files.iter().map(|(name, bytes, modified)| format!("{name} {bytes} {modified}")).collect();
    let has_weights = files.iter().any(|(name, ..)| name.ends_with(weights));
    has_weights.then(|| format!("{:x}", Sha256::digest(lines.join("\n"))))
}
