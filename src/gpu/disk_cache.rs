//! Keeps what was slow to learn about a device in the user's cache folder. Any of it may be missing or be deleted.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use crate::atomic;

/// Returns what [`write`] stored under this key.
pub fn read(kind: &str, key: impl Hash) -> Option<Vec<u8>> {
    std::fs::read(path(kind, key)?).ok()
}

/// Stores `contents` atomically, if the folder can be written. `kind` names a subfolder, and ends in the version of the
/// contents' format.
pub fn write(kind: &str, key: impl Hash, contents: &[u8]) {
    let Some(path) = path(kind, key) else { return };
    let _ = path.parent().map(std::fs::create_dir_all);
    if let Err(fault) = atomic::write(&path, contents) {
        log::debug!("cannot write to the cache: {fault}");
    }
}

fn path(kind: &str, key: impl Hash) -> Option<PathBuf> {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    Some(dirs::cache_dir()?.join("warpweft").join(kind).join(format!("{:016x}", hasher.finish())))
}
