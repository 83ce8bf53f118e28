//! Replaces one file atomically.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::draft::Draft;
use crate::error::{Error, Result};

/// The Unix mode of a new file before the umask, and that of one which only its owner may read.
const USUAL_MODE: u32 = 0o666;
const PRIVATE_MODE: u32 = 0o600;
/// Linux gives up on a chain of symbolic links at this length.
const MAX_LINKS: usize = 40;

/// New contents for a file, which take the place of the old ones at [`Self::commit`].
///
/// A symbolic link stays, and the file that it points to is replaced. The new file has the old one's permissions, and
/// a file that may not be written is not replaced. A pipe or a device has nothing to lose, and is written directly.
pub struct AtomicFile {
    file: File,
    /// This is `None` for a pipe or a device. It follows `file`, because Windows removes only closed files.
    draft: Option<Draft>,
    destination: PathBuf,
}

impl AtomicFile {
    /// Starts to write `path`. If there is no such file yet, it gets the usual permissions.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::with_mode(path, USUAL_MODE)
    }

    /// Waits until the contents are on the disk, and gives them their name.
    pub fn commit(self) -> io::Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        self.file.sync_all()?;
        draft.publish(|draft| fs::rename(draft, &self.destination))
    }

    fn with_mode(path: &Path, new_file_mode: u32) -> io::Result<Self> {
        let destination = follow_links(path)?;
        // Opening the old file without truncating it checks the permission to change it.
        let old = match File::options().append(true).open(&destination) {
            Ok(file) => {
                let metadata = file.metadata()?;
                if !metadata.is_file() || is_file_descriptor(&destination) {
                    return Ok(Self { file, draft: None, destination });
                }
                Some(metadata)
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => None,
            Err(cause) => return Err(cause),
        };
        // Nobody else may open the draft before it has the old file's permissions.
        let mode = if old.is_some() { PRIVATE_MODE } else { new_file_mode };
        let folder = destination.parent().unwrap_or(&destination);
        let (draft, file) = Draft::new(folder, &destination, |path| create_new(path, mode))?;
        if let Some(old) = old {
            copy_permissions(&old, &file);
        }
        Ok(Self { file, draft: Some(draft), destination })
    }

    fn write_and_commit(mut self, contents: &[u8]) -> io::Result<()> {
        self.write_all(contents)?;
        self.commit()
    }
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Replaces the contents of `path`, as an [`AtomicFile`] does.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    AtomicFile::create(path).and_then(|file| file.write_and_commit(contents.as_ref())).map_err(Error::io(path))
}

/// Does what [`write`] does, but makes a new file readable by its owner alone.
#[cfg(any(feature = "cli", feature = "desktop"))]
pub fn write_private(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let file = AtomicFile::with_mode(path, PRIVATE_MODE);
    file.and_then(|file| file.write_and_commit(contents.as_ref())).map_err(Error::io(path))
}

/// Returns the absolute path of the file that writing to `path` would change. That file need not exist.
pub fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        if !path.is_symlink() || is_file_descriptor(&path) {
            return Ok(path);
        }
        let target = fs::read_link(&path)?;
        path.pop();
        path.push(target);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

/// Whether `path` stands for a file that is already open, as the target of `/dev/stdout` does.
fn is_file_descriptor(path: &Path) -> bool {
    path.starts_with("/dev/fd") || path.starts_with("/proc/self/fd")
}

#[cfg(unix)]
fn create_new(path: &Path, mode: u32) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options().write(true).create_new(true).mode(mode).open(path)
}

#[cfg(not(unix))]
fn create_new(path: &Path, _mode: u32) -> io::Result<File> {
    File::create_new(path)
}

/// Gives `new` the owner, group and mode of `old`, as far as this user and this file system allow.
#[cfg(unix)]
fn copy_permissions(old: &Metadata, new: &File) {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    let mut mode = old.mode() & 0o777;
    if fchown(new, None, Some(old.gid())).is_err() {
        // The file now has another group, which gets no more than everyone had.
        mode &= !0o070 | (mode << 3);
    }
    let _ = new.set_permissions(fs::Permissions::from_mode(mode));
    let _ = fchown(new, Some(old.uid()), None);
}

/// On Windows a new file takes the access rules of its folder.
#[cfg(not(unix))]
fn copy_permissions(_old: &Metadata, _new: &File) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_contents_stay_until_the_commit() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write(&path, "old").unwrap();
        let mut abandoned = AtomicFile::create(&path).unwrap();
        abandoned.write_all(b"half").unwrap();
        drop(abandoned);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        write(&path, "new").unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn links_and_modes_survive() {
        use std::os::unix::fs::{PermissionsExt, symlink};

        let folder = tempfile::tempdir().unwrap();
        let [link, target, cycle] = ["link", "target", "cycle"].map(|name| folder.path().join(name));
        symlink("target", &link).unwrap();
        write(&link, "made through a dangling link").unwrap();
        for mode in [0o600, 0o640, 0o664] {
            fs::set_permissions(&target, fs::Permissions::from_mode(mode)).unwrap();
            write(&link, mode.to_string()).unwrap();
            assert!(link.is_symlink());
            assert_eq!(fs::read_to_string(&target).unwrap(), mode.to_string());
            assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, mode);
        }
        symlink("cycle", &cycle).unwrap();
        assert!(write(&cycle, "").is_err());
    }
}
