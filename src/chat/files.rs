//! The checkpoint's small files, any of which may be absent.

use serde::Deserialize;

use crate::weights::Config;
use crate::{Checkpoint, Error, Result};

/// The JSON object in the file `name`; an empty one if there is no such file.
pub async fn json(checkpoint: &Checkpoint, name: &str) -> Result<Config> {
    Config::parse(name, checkpoint.file(name).await?.as_deref().unwrap_or(b"{}"))
}

/// The text of the file `name`, without a byte-order mark.
pub async fn text(checkpoint: &Checkpoint, name: &str) -> Result<Option<String>> {
    let Some(bytes) = checkpoint.file(name).await? else { return Ok(None) };
    let text = str::from_utf8(&bytes).map_err(|cause| Error::Checkpoint(format!("{name} is not UTF-8: {cause}")))?;
    Ok(Some(text.trim_start_matches('\u{feff}').into()))
}

/// The two files that name special tokens, the one that transformers prefers first.
pub async fn special_token_files(checkpoint: &Checkpoint) -> Result<[Config; 2]> {
    let config = json(checkpoint, "tokenizer_config.json").await?;
    let map = json(checkpoint, "special_tokens_map.json").await?;
    Ok(if config.has("added_tokens_decoder") { [config, map] } else { [map, config] })
}

/// A special token as those files write it.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with `content`")]
pub enum SpecialToken {
    Plain(String),
    Described { content: String },
}

impl SpecialToken {
    pub fn into_text(self) -> String {
        let (Self::Plain(text) | Self::Described { content: text }) = self;
        text
    }
}
