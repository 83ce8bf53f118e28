//! JSON files that say which version of their format they have.

use std::fs;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The contents of a file, besides its `version`.
pub trait Versioned: Serialize + DeserializeOwned {
    /// The version rises whenever an older release would misread or lose something.
    const VERSION: u64;

    /// Checks what the types alone do not ensure.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

pub fn encode<T: Versioned>(contents: &T) -> String {
    #[derive(Serialize)]
    struct File<'a, T> {
        version: u64,
        #[serde(flatten)]
        contents: &'a T,
    }
    serde_json::to_string_pretty(&File { version: T::VERSION, contents }).expect("every key is a string") + "\n"
}

pub fn read<T: Versioned>(path: &Path) -> Result<T> {
    let text = fs::read_to_string(path).map_err(Error::io(path))?;
    decode(&text).map_err(|problem| Error::request(format!("{} {problem}", path.display())))
}

/// Reads a file's text. An error is the rest of a sentence that starts with the file's name.
pub fn decode<T: Versioned>(text: &str) -> Result<T, String> {
    let damaged = |cause: String| format!("is damaged ({cause}); repair or delete it");
    let mut fields: Map<String, Value> =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| damaged(cause.to_string()))?;
    match fields.remove("version").as_ref().and_then(Value::as_u64) {
        Some(version) if version > T::VERSION => {
            Err(format!("has version {version}, and this release reads up to {}; update warpweft", T::VERSION))
        }
        Some(1..) => {
            let contents: T = serde_json::from_value(fields.into()).map_err(|cause| damaged(cause.to_string()))?;
            contents.check().map_err(damaged).map(|()| contents)
        }
        _ => Err(damaged("it has no version".into())),
    }
}
