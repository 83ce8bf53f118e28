//! The blob store in which huggingface_hub keeps one copy of a large file for all the repositories that have it.
//!
//! ```text
//! blobs/.huggingface-shared-blobs    "1": the version of this layout
//! blobs/XX/XET_HASH                  the file; a model's blobs/ETAG is a link to it
//! blobs/XX/XET_HASH.refs             those links, one a line, relative to the cache; some may be gone
//! blobs/XX/XET_HASH.lock             held while a link is added or the file is deleted
//! ```
//!
//! This client links to entries and deletes those that nothing uses. It adds none, as it cannot check a Xet hash.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::cache::{Cache, LockedBlob, create_shared, lock_file, symlink};
use super::names::Hash;

const MARKER_FILE: &str = ".huggingface-shared-blobs";
/// Every user of a cache must be able to write the `.refs` and `.lock` files.
const SHARED_MODE: u32 = 0o666;

/// One file in the store.
pub struct SharedBlob {
    cache_root: PathBuf,
    xet_hash: Hash,
}

impl SharedBlob {
    /// Returns the entry with this hash, if the cache has a store of a known layout and the store has the entry.
    pub fn find(cache_root: &Path, xet_hash: Hash) -> Option<Self> {
        let version = fs::read_to_string(cache_root.join("blobs").join(MARKER_FILE)).ok()?;
        let entry = Self { cache_root: cache_root.into(), xet_hash };
        (version.trim_end() == "1" && entry.path().is_file()).then_some(entry)
    }

    pub fn path(&self) -> PathBuf {
        self.cache_root.join(self.relative_path())
    }

    /// Makes `blob`, which must not exist, a link to this entry.
    pub fn link(&self, cache: &Cache, blob: &LockedBlob) -> io::Result<()> {
        let _lock = self.lock()?;
        // The entry may have been deleted before the lock was taken.
        self.path().metadata()?;
        // The reference is on the disk before the link, so that no client deletes an entry that is in use.
        let refs_path = self.path().with_extension("refs");
        let mut refs =
            create_shared(&refs_path, SHARED_MODE).or_else(|_| File::options().append(true).open(&refs_path))?;
        refs.write_all(format!("{}/blobs/{}\n", cache.folder_name, blob.name).as_bytes())?;
        refs.sync_all()?;
        symlink(&format!("../../{}", self.relative_path()), &blob.path)
    }

    fn relative_path(&self) -> String {
        let hash = self.xet_hash.as_str();
        format!("blobs/{}/{hash}", &hash[..2])
    }

    fn lock(&self) -> io::Result<File> {
        lock_file(&self.path().with_extension("lock"), SHARED_MODE)
    }
}

#[cfg(any(feature = "cli", feature = "desktop"))]
impl SharedBlob {
    /// Returns the entry that a model's `blob` is a link to, if it is one.
    pub fn linked_from(cache_root: &Path, blob: &Path) -> Option<Self> {
        let target = fs::read_link(blob).ok()?;
        let entry = Self::find(cache_root, Hash::parse(target.file_name()?.to_str()?)?)?;
        (blob.canonicalize().ok()? == entry.path().canonicalize().ok()?).then_some(entry)
    }

    /// Deletes the entry if none of its references still leads to it. Any doubt about them keeps it.
    pub fn delete_if_unused(&self) -> io::Result<()> {
        let _lock = self.lock()?;
        let refs_path = self.path().with_extension("refs");
        let entry = self.path().canonicalize()?;
        for reference in fs::read_to_string(&refs_path)?.lines() {
            match self.cache_root.join(reference).canonicalize() {
                Ok(target) if target == entry => return Ok(()),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(cause),
                _ => {}
            }
        }
        fs::remove_file(self.path())?;
        fs::remove_file(refs_path)
    }
}
