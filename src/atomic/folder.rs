//! Writes a new folder atomically.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::draft::{Draft, LOCK_FILE, clear_abandoned_drafts};
use crate::error::{Error, Result};
use crate::printable::printable;

/// The folder within the draft that is being filled.
const CONTENTS: &str = "contents";
/// A freshly formatted volume has this folder and counts as empty.
const LOST_AND_FOUND: &str = "lost+found";

/// The contents of a folder that is absent or empty, which appear there at [`Self::commit`].
///
/// A folder that exists is filled and not replaced, since it may be a mount point or have permissions of its own.
pub struct AtomicFolder {
    /// This comes before `draft`, because Windows removes only closed files.
    _lock: File,
    draft: Draft,
    destination: PathBuf,
}

impl AtomicFolder {
    /// Fails if anything is at `path` but an empty folder.
    pub fn create(path: &Path) -> Result<Self> {
        let destination = std::path::absolute(path).map_err(Error::io(path))?;
        let parent = destination.parent().unwrap_or(&destination);
        let draft_folder = if destination.is_dir() { &destination } else { parent };
        clear_abandoned_drafts(draft_folder, &destination);
        if is_occupied(&destination, None).map_err(Error::io(path))? {
            return Err(occupied(path));
        }
        fs::create_dir_all(draft_folder).map_err(Error::io(draft_folder))?;
        let create = |draft: &Path| {
            fs::create_dir(draft)?;
            fs::create_dir(draft.join(CONTENTS))?;
            File::create(draft.join(LOCK_FILE))
        };
        let (draft, lock) = Draft::new(draft_folder, &destination, create).map_err(Error::io(path))?;
        Ok(Self { _lock: lock, draft, destination })
    }

    /// Returns the folder to write the contents in.
    pub fn path(&self) -> PathBuf {
        self.draft.path.join(CONTENTS)
    }

    /// Waits until the contents are on the disk, and moves them to the destination.
    ///
    /// Into a folder that exists they move one by one, so `last_file` should be the one that makes them usable.
    pub fn commit(self, last_file: &str) -> Result<()> {
        let destination = &self.destination;
        sync_files(&self.path()).map_err(Error::io(destination))?;
        if is_occupied(destination, Some(&self.draft.path)).map_err(Error::io(destination))? {
            return Err(occupied(destination));
        }
        let move_contents = |draft: &Path| {
            let contents = draft.join(CONTENTS);
            if !destination.is_dir() {
                return fs::rename(contents, destination);
            }
            let entries = fs::read_dir(&contents)?.map(|entry| entry.map(|entry| entry.file_name()));
            let mut names = entries.collect::<io::Result<Vec<_>>>()?;
            names.sort_by_key(|name| name == last_file);
            names.iter().try_for_each(|name| fs::rename(contents.join(name), destination.join(name)))
        };
        self.draft.publish(move_contents).map_err(Error::io(destination))
    }
}

/// Whether anything is at `path` other than a folder that is empty but for `own_draft`.
fn is_occupied(path: &Path, own_draft: Option<&Path>) -> io::Result<bool> {
    if !path.is_dir() {
        return match path.symlink_metadata() {
            Ok(_) => Ok(true),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
            Err(cause) => Err(cause),
        };
    }
    for entry in fs::read_dir(path)? {
        let name = entry?.file_name();
        if name != LOST_AND_FOUND && Some(name.as_os_str()) != own_draft.and_then(Path::file_name) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn occupied(path: &Path) -> Error {
    Error::request(format!("{} already exists and is not an empty folder; give a new one", printable(path.display())))
}

fn sync_files(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            sync_files(&path)?;
        } else {
            File::options().write(true).open(path)?.sync_all()?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let mut names: Vec<_> =
            fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[cfg(unix)]
    #[test]
    fn an_empty_folder_is_filled_and_not_replaced() {
        use std::os::unix::fs::{MetadataExt, PermissionsExt};

        let parent = tempfile::tempdir().unwrap();
        let out = parent.path().join("volume");
        fs::create_dir_all(out.join(LOST_AND_FOUND)).unwrap();
        fs::set_permissions(&out, fs::Permissions::from_mode(0o700)).unwrap();
        let before = out.metadata().unwrap();
        let folder = AtomicFolder::create(&out).unwrap();
        fs::write(folder.path().join("a"), "a").unwrap();
        assert_eq!(names(parent.path()), ["volume"]);
        folder.commit("a").unwrap();
        let after = out.metadata().unwrap();
        assert_eq!((after.ino(), after.mode()), (before.ino(), before.mode()));
        assert_eq!(names(&out), ["a", LOST_AND_FOUND]);
    }

    #[test]
    fn a_file_that_appears_meanwhile_is_kept() {
        let out = tempfile::tempdir().unwrap();
        let folder = AtomicFolder::create(out.path()).unwrap();
        fs::write(folder.path().join("a"), "new").unwrap();
        fs::write(out.path().join("a"), "mine").unwrap();
        assert!(folder.commit("a").is_err());
        assert_eq!(names(out.path()), ["a"]);
        assert_eq!(fs::read(out.path().join("a")).unwrap(), b"mine");
    }

    #[test]
    fn the_next_run_removes_what_a_crash_left_but_not_a_draft_in_use() {
        let parent = tempfile::tempdir().unwrap();
        let out = parent.path().join("out");
        let in_use = AtomicFolder::create(&out).unwrap();
        let abandoned = PathBuf::from(format!("{}-crashed", in_use.draft.path.display()));
        fs::create_dir_all(abandoned.join(CONTENTS)).unwrap();
        fs::write(abandoned.join(LOCK_FILE), "").unwrap();
        drop(AtomicFolder::create(&out).unwrap());
        assert!(in_use.path().exists() && !abandoned.exists());
    }
}
