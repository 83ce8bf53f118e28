//! Reads the text files that users hand to a model.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// This is about two million tokens of text, or one million ids.
const MAX_BYTES: u64 = 8 << 20;

/// Reads the file at `path`, as [`read_from`] does.
pub fn read(path: &Path) -> Result<String> {
    read_from(File::open(path).map_err(Error::io(path))?, path)
}

/// Reads UTF-8 text, drops a byte-order mark and turns `\r\n` into `\n`. Errors call the input `name`.
pub fn read_from(reader: impl Read, name: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io(name))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::request(format!("{} is larger than the limit of {} MiB", name.display(), MAX_BYTES >> 20)));
    }
    match str::from_utf8(&bytes) {
        // UTF-16 without a byte-order mark is often valid UTF-8, full of NULs.
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")),
        _ => Err(Error::request(format!("{} is not UTF-8 text; save it as UTF-8", name.display()))),
    }
}
