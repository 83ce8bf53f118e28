//! A checkpoint's files in a folder on disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};

use crate::error::Error;
use crate::weights::source::{Bytes, Pending, Source};

/// Maps each range for only as long as it is in use, so that loading keeps little resident.
pub struct Folder(pub PathBuf);

impl Source for Folder {
    fn length<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        let path = self.0.join(file);
        Box::pin(async move {
            match fs::metadata(&path) {
                Ok(metadata) if metadata.is_file() => Ok(Some(metadata.len())),
                // Opening a pipe would wait for ever.
                Ok(_) => Err(Error::io(path)(io::Error::other("not a regular file"))),
                Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(path)(cause)),
                Err(_) if path.is_symlink() => Err(Error::io(path)(io::Error::other("a link to a missing file"))),
                Err(_) => Ok(None),
            }
        })
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Bytes> {
        let path = self.0.join(file);
        Box::pin(async move { Ok(Box::new(map(&path, range).map_err(Error::io(&path))?) as Bytes) })
    }

    fn names(&self) -> Pending<'_, Vec<String>> {
        Box::pin(async move {
            let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
            fs::read_dir(&self.0).and_then(|entries| entries.map(name).collect()).map_err(Error::io(&self.0))
        })
    }
}

fn map(path: &Path, range: Range<u64>) -> io::Result<Mmap> {
    let file = File::open(path)?;
    if file.metadata()?.len() < range.end {
        return Err(io::Error::other("the file became shorter while it was being read"));
    }
    let length = usize::try_from(range.end - range.start).map_err(io::Error::other)?;
    // SAFETY: the range lies within the file and is only read. As with any mapping, no other process may change the
    // file meanwhile; the hub cache and `write_quantised` never change a file that has its final name.
    unsafe { MmapOptions::new().offset(range.start).len(length).populate().map(&file) }
}
