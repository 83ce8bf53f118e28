//! A checkpoint's files in a folder on disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};

use crate::config::CONFIG_FILE;
use crate::error::{Error, Result};
use crate::printable::printable;
use crate::weights::container::gguf::choice::{GgufFile, is_gguf_name};
use crate::weights::container::gguf::header::MAGIC;
use crate::weights::lora;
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

/// Returns the folder and the name of the GGUF file that `path` is, or of the only GGUF model in the folder `path`. A
/// folder in the Hugging Face layout gives `None`, even if it also holds GGUF files.
pub fn gguf_file_at(path: &Path) -> Result<Option<(Folder, String)>> {
    let metadata = path.metadata().map_err(Error::io(path))?;
    if metadata.is_dir() {
        return Ok(only_gguf_model(path)?.map(|file| (Folder(path.into()), file)));
    }
    // Ollama keeps GGUF files under their hashes, with no extension.
    let has_magic = || {
        let mut magic = [0; 4];
        metadata.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && magic == *MAGIC
    };
    match (path.parent(), path.file_name().and_then(|name| name.to_str())) {
        (Some(folder), Some(name)) if is_gguf_name(name) || has_magic() => {
            Ok(Some((Folder(folder.into()), name.into())))
        }
        _ => Err(Error::Checkpoint(format!(
            "{} is a file, and not a GGUF one; give the folder that holds config.json and the safetensors weights",
            printable(path.display())
        ))),
    }
}

fn only_gguf_model(folder: &Path) -> Result<Option<String>> {
    let describe = |entry: fs::DirEntry| {
        Some((entry.file_name().into_string().ok()?, entry.path().metadata().map_or(0, |metadata| metadata.len())))
    };
    let files: Vec<(String, u64)> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(describe).collect();
    let has_config = files.iter().any(|(name, _)| name == CONFIG_FILE || name == lora::CONFIG_FILE);
    if has_config && files.iter().any(|(name, _)| name.ends_with(".safetensors")) {
        return Ok(None);
    }
    let models = GgufFile::among(files.iter().map(|(name, bytes)| (name.as_str(), *bytes)));
    GgufFile::choose(models, None, &folder.display().to_string(), |model| {
        folder.join(&model.file).display().to_string()
    })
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
