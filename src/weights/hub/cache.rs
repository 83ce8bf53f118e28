//! One model's part of the hub cache.
//!
//! ```text
//! models--owner--name/refs/main                  a commit
//! models--owner--name/blobs/HASH                 a verified file; HASH.incomplete until then
//! models--owner--name/snapshots/COMMIT/FILE      a link to a blob
//! models--owner--name/.no_exist/COMMIT/FILE      empty: the commit has no such file
//! .locks/models--owner--name/HASH.lock           held while the blob is written
//! ```

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::names::{Hash, ModelId};
use crate::error::{Error, Result};

pub struct Cache {
    model: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &ModelId) -> Self {
        Self { model: root.join(id.folder_name()), locks: root.join(".locks").join(id.folder_name()) }
    }

    /// The commit that the main branch had when it was last fetched.
    pub fn main(&self) -> Option<Snapshot<'_>> {
        Hash::parse(&fs::read_to_string(self.model.join("refs/main")).ok()?).map(|commit| self.snapshot(commit))
    }

    pub fn snapshot(&self, commit: Hash) -> Snapshot<'_> {
        Snapshot { cache: self, commit }
    }
}

/// The cached files of one commit. File names must be plain, with no folder.
pub struct Snapshot<'a> {
    cache: &'a Cache,
    pub commit: Hash,
}

/// A blob that no other process writes while this lasts.
pub struct LockedBlob {
    pub path: PathBuf,
    _lock: File,
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        self.cache.model.join("snapshots").join(self.commit.as_str())
    }

    pub fn has(&self, file: &str) -> bool {
        self.folder().join(file).is_file()
    }

    /// Whether the commit is known to have no such file.
    pub fn lacks(&self, file: &str) -> bool {
        self.absence(file).is_file()
    }

    pub fn note_absence(&self, file: &str) -> Result<()> {
        create(&self.absence(file), |path| fs::write(path, ""))
    }

    pub fn make_main(&self) -> Result<()> {
        create(&self.cache.model.join("refs/main"), |path| {
            // Unlike a plain temporary file, this gets the usual permissions, so that a cache can be shared.
            let mut draft = tempfile::Builder::new().make_in(&self.cache.model, |draft| File::create_new(draft))?;
            draft.write_all(self.commit.as_str().as_bytes())?;
            draft.persist(path).map(drop).map_err(io::Error::from)
        })
    }

    /// Waits for any other process that is downloading the same contents.
    pub fn lock_blob(&self, hash: &Hash) -> Result<LockedBlob> {
        let lock = create(&self.cache.locks.join(format!("{}.lock", hash.as_str())), |path| {
            let file = File::options().create(true).append(true).read(true).open(path)?;
            match file.lock() {
                Err(cause) if cause.kind() != io::ErrorKind::Unsupported => Err(cause),
                _ => Ok(file),
            }
        })?;
        let path = create(&self.cache.model.join("blobs").join(hash.as_str()), |path| Ok(path.to_owned()))?;
        Ok(LockedBlob { path, _lock: lock })
    }

    /// Where there are no symbolic links, the blob itself moves into the snapshot.
    pub fn link(&self, file: &str, blob: &LockedBlob) -> Result<()> {
        create(&self.folder().join(file), |path| {
            // What stands there is a link whose blob was deleted.
            if path.is_symlink() {
                fs::remove_file(path)?;
            }
            #[cfg(unix)]
            if let Some(hash) = blob.path.file_name()
                && std::os::unix::fs::symlink(Path::new("../../blobs").join(hash), path).is_ok()
            {
                return Ok(());
            }
            fs::rename(&blob.path, path)
        })
    }

    fn absence(&self, file: &str) -> PathBuf {
        self.cache.model.join(".no_exist").join(self.commit.as_str()).join(file)
    }
}

/// Runs `make` once the folder of `path` exists.
fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make(path)).map_err(Error::io(path))
}
