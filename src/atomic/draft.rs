//! The hidden files and folders in which new contents are written.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::printable::printable;

const DRAFT_PREFIX: &str = ".warpweft-partial-";
/// The file that is locked in a draft folder. A draft file is locked itself.
pub const LOCK_FILE: &str = "lock";

/// The drafts of this process. The mutex is held while one is created, published or removed.
static OPEN_DRAFTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A hidden file or folder that is removed when this is dropped.
pub struct Draft {
    pub path: PathBuf,
}

impl Draft {
    /// Calls `create` with an unused path in `folder`, for the draft of `destination`. It returns the file to lock.
    pub fn new(
        folder: &Path,
        destination: &Path,
        create: impl FnMut(&Path) -> io::Result<File>,
    ) -> io::Result<(Self, File)> {
        let mut open_drafts = open_drafts();
        let created = tempfile::Builder::new().prefix(&prefix_for(destination)).make_in(folder, create)?;
        let (file, path) = created.keep()?;
        open_drafts.push(path.clone());
        // On a file system without locks, no draft is ever taken for abandoned.
        let _ = file.try_lock();
        Ok((Self { path }, file))
    }

    /// Runs `rename`, which gives the contents their final name, without a signal handler coming between its steps.
    pub fn publish(&self, rename: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let _open_drafts = open_drafts();
        rename(&self.path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let mut open_drafts = open_drafts();
        open_drafts.retain(|path| *path != self.path);
        let _ = remove(&self.path);
    }
}

/// Removes this process's drafts before a signal ends it. A thread that then uses a draft waits for the end.
#[cfg(feature = "cli")]
pub fn remove_open_drafts() {
    let open_drafts = open_drafts();
    for path in open_drafts.iter() {
        // The writing thread is still running, and may add a file while the folder is being emptied.
        while remove(path).is_err_and(|cause| cause.kind() == io::ErrorKind::DirectoryNotEmpty) {}
    }
    std::mem::forget(open_drafts);
}

/// Removes the drafts of `destination` that an interrupted run left in `folder`, and warns about any others.
///
/// Those of other destinations stay because locks are not shared between machines on every network file system.
pub fn clear_abandoned_drafts(folder: &Path, destination: &Path) {
    let own_prefix = prefix_for(destination);
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = entry.path();
        if !name.starts_with(DRAFT_PREFIX) || !is_abandoned(&path) {
            continue;
        }
        if !name.starts_with(&own_prefix) || remove(&path).is_err() {
            log::warn!("{} seems to be left from an interrupted run; if so, delete it", printable(path.display()));
        }
    }
}

fn is_abandoned(draft: &Path) -> bool {
    let lock_path = if draft.is_dir() { draft.join(LOCK_FILE) } else { draft.to_owned() };
    match File::options().write(true).open(lock_path) {
        Ok(file) => file.try_lock().is_ok(),
        Err(cause) => cause.kind() == io::ErrorKind::NotFound,
    }
}

/// The start of the names of `destination`'s drafts. It holds a hash, because a name may already be as long as allowed.
fn prefix_for(destination: &Path) -> String {
    let mut hasher = DefaultHasher::new();
    destination.file_name().hash(&mut hasher);
    format!("{DRAFT_PREFIX}{:08x}-", hasher.finish() as u32)
}

fn remove(path: &Path) -> io::Result<()> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn open_drafts() -> MutexGuard<'static, Vec<PathBuf>> {
    OPEN_DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}
