//! The files that users hand to commands.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;

use crate::weights::printable;
use crate::{Error, Result};

/// About two million tokens of text, or one million ids.
const LARGEST_INPUT_BYTES: u64 = 8 << 20;

/// UTF-8 text, without a byte-order mark and with `\n` for `\r\n`.
pub fn read_text(reader: impl Read, name: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(LARGEST_INPUT_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io(name))?;
    if bytes.len() as u64 > LARGEST_INPUT_BYTES {
        return Err(refuse(name, format!("is larger than the limit of {} MiB", LARGEST_INPUT_BYTES >> 20)));
    }
    // UTF-16 without a byte-order mark is often valid UTF-8, full of NULs.
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| refuse(name, "is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn text(path: &Path) -> Result<String> {
    read_text(File::open(path).map_err(Error::io(path))?, path)
}

pub fn json(path: &Path) -> Result<Value> {
    serde_json::from_str(&text(path)?).map_err(|cause| refuse(path, format!("is not valid JSON: {cause}")))
}

/// A JSON array of one or more token ids, each under `vocab_size`.
pub fn ids(path: &Path, vocab_size: usize) -> Result<Vec<u32>> {
    let Value::Array(values) = json(path)? else {
        return Err(refuse(path, "must hold a JSON array of token ids, such as [1, 52, 7]"));
    };
    if values.is_empty() {
        return Err(refuse(path, "has no token ids, so the prompt is empty"));
    }
    let id = |(position, value): (usize, &Value)| match value.as_u64() {
        Some(id) if id < vocab_size as u64 => Ok(id as u32),
        _ => {
            let (value, last) = (printable(value), vocab_size - 1);
            Err(refuse(
                path,
                format!("has {value} at position {position}; this model's token ids are the integers 0 to {last}"),
            ))
        }
    };
    values.iter().enumerate().map(id).collect()
}

fn refuse(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::request(format!("{} {problem}", path.display()))
}
