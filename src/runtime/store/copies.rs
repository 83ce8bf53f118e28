//! Quantised copies, which load quickly and do not need their originals.
//!
//! ```text
//! KEY/origin.json      what it is a copy of
//! KEY/NAME-q8/         a checkpoint, as `warpweft quantize` writes it
//! .draft-…/copy/       one that is being written or deleted
//! .draft-…/lock        held meanwhile, since several programs share the folder
//! ```

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::weights_path;
use crate::runtime::source::ModelSource;
use crate::runtime::versioned::{self, Versioned};
use crate::weights::{Hub, entries};
use crate::{Checkpoint, Error, Progress, Quant, Result, atomic};

const ORIGIN_FILE: &str = "origin.json";
const DRAFT_PREFIX: &str = ".draft-";
const LOCK_FILE: &str = "lock";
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
    pub quant: Quant,
    /// The original's [`fingerprint`], since a folder may be trained afterwards, and a download updated.
    fingerprint: Option<String>,
}

impl Versioned for Origin {
    const VERSION: u64 = 1;
}

impl QuantisedCopy {
    fn read(folder: PathBuf) -> Result<Self> {
        Ok(Self { origin: versioned::read(&folder.join(ORIGIN_FILE))?, folder })
    }

    /// Returns the name to list it under, such as `owner/name+q8`.
    pub fn name(&self) -> String {
        format!("{}+{}", self.origin.source.full_name(), self.origin.quant)
    }

    pub fn checkpoint_folder(&self) -> PathBuf {
        let name = Path::new(self.origin.source.location()).file_name().unwrap_or_default();
        // Windows allows no colon in a name, and the name of a GGUF model on the hub has one.
        let name = if cfg!(windows) { name.to_string_lossy().replace(':', "-") } else { name.display().to_string() };
        self.folder.join(format!("{name}-{}", self.origin.quant))
    }

    /// Whether the copy may be used, which it may not if the original is still there and has changed.
    fn is_current(&self, hub: &Hub) -> bool {
        match (&self.origin.source, &self.origin.fingerprint) {
            // The first release did not note a download's commit.
            (ModelSource::Hub(_), None) => true,
            (source, then) => fingerprint(source, hub).is_none_or(|now| Some(&now) == then.as_ref()),
        }
    }
}

/// Splits the name of a copy into the name of its original and its format.
pub fn split_name(name: &str) -> Option<(&str, Quant)> {
    let (original, quant) = name.rsplit_once('+')?;
    Some((original, quant.parse().ok()?))
}

/// A hidden folder that is locked while it is in use, and removed when this is dropped.
struct Draft {
    _lock: File,
    folder: TempDir,
}

impl Draft {
    fn create(parent: &Path) -> std::io::Result<Self> {
        fs::create_dir_all(parent)?;
        let folder = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempdir_in(parent)?;
        let lock = File::create(folder.path().join(LOCK_FILE))?;
        // On a file system without locks, no draft is ever taken for abandoned.
        let _ = lock.lock();
        Ok(Self { _lock: lock, folder })
    }

    fn copy_folder(&self) -> PathBuf {
        self.folder.path().join("copy")
    }
}

impl Copies {
    /// Returns each copy's folder, with the copy or the reason why it cannot be read.
    pub fn list(&self) -> Vec<(PathBuf, Result<QuantisedCopy>)> {
        let finished = self.folders().filter(|folder| !is_draft(folder));
        finished.map(|folder| (folder.clone(), QuantisedCopy::read(folder))).collect()
    }

    /// Finds an up-to-date copy. It fails if there is one that this release cannot read, which must then not be replaced.
    pub fn find(&self, source: &ModelSource, quant: Quant, hub: &Hub) -> Result<Option<QuantisedCopy>> {
        let folder = self.folder_for(source, quant);
        if !folder.exists() {
            return Ok(None);
        }
        let copy = QuantisedCopy::read(folder)?;
        Ok(copy.is_current(hub).then_some(copy))
    }

    /// Writes a copy, which appears whole or not at all, and takes the place of one that is out of date.
    pub async fn make(
        &self,
        source: &ModelSource,
        original: &Checkpoint,
        quant: Quant,
        hub: &Hub,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<QuantisedCopy> {
        self.clear_abandoned_drafts();
        let draft = Draft::create(&self.0).map_err(Error::io(&self.0))?;
        let origin = Origin { source: source.clone(), quant, fingerprint: fingerprint(source, hub) };
        let copy = QuantisedCopy { folder: draft.copy_folder(), origin };
        fs::create_dir(&copy.folder).map_err(Error::io(&copy.folder))?;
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
        let draft = Draft::create(&self.0).map_err(Error::io(&self.0))?;
        let doomed = draft.copy_folder();
        fs::rename(folder, &doomed).and_then(|()| fs::remove_dir_all(doomed)).map_err(Error::io(folder))
    }

    /// Removes the drafts that no program holds any more.
    pub fn clear_abandoned_drafts(&self) {
        let is_abandoned = |draft: &PathBuf| match File::open(draft.join(LOCK_FILE)) {
            Ok(lock) => lock.try_lock().is_ok(),
            // An empty draft may be about to get its lock.
            Err(_) => entries(draft).any(|entry| !entry.ends_with(LOCK_FILE)),
        };
        for draft in self.folders().filter(|folder| is_draft(folder)).filter(is_abandoned) {
            let _ = fs::remove_dir_all(draft);
        }
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        entries(&self.0).filter(|path| path.is_dir())
    }

    fn folder_for(&self, source: &ModelSource, quant: Quant) -> PathBuf {
        self.0.join(format!("{:.16x}-{quant}", Sha256::digest(source.location())))
    }
}

fn is_draft(folder: &Path) -> bool {
    folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DRAFT_PREFIX))
}

/// Returns a download's commit, the digest of one of Ollama's files, or else a hash of the names, sizes and times of a
/// folder's model files or of a GGUF file. It gives `None` if the weights are gone.
fn fingerprint(source: &ModelSource, hub: &Hub) -> Option<String> {
    let last_name = |path: PathBuf| Some(path.file_name()?.to_str()?.to_owned());
    let folder = match source {
        ModelSource::Hub(id) => return last_name(hub.cached_folder(id)?),
        ModelSource::Folder(path) => Path::new(path),
    };
    let weights = weights_path(folder);
    if weights != folder {
        return last_name(weights);
    }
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
