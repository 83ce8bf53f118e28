//! The JSON files that users hand to commands.

use std::path::Path;

use serde_json::Value;

use crate::printable::printable;
use crate::runtime::text_file;
use crate::{Error, Result};

pub fn json(path: &Path) -> Result<Value> {
    serde_json::from_str(&text_file::read(path)?).map_err(|cause| refuse(path, format!("is not valid JSON: {cause}")))
}

/// Reads a JSON array of one or more token ids, each under `vocab_size`.
pub fn ids(path: &Path, vocab_size: usize) -> Result<Vec<u32>> {
    let Value::Array(values) = json(path)? else {
        return Err(refuse(path, "must hold a JSON array of token ids, such as [1, 52, 7]"));
    };
    if values.is_empty() {
        return Err(refuse(path, "has no token ids, so the prompt is empty"));
    }
    let mut ids = Vec::with_capacity(values.len());
    for (position, value) in values.iter().enumerate() {
        match value.as_u64() {
            Some(id) if id < vocab_size as u64 => ids.push(id as u32),
            _ => {
                let range = format!("this model's token ids are the integers 0 to {}", vocab_size - 1);
                return Err(refuse(path, format!("has {} at position {position}; {range}", printable(value))));
            }
        }
    }
    Ok(ids)
}

fn refuse(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::request(format!("{} {problem}", path.display()))
}
