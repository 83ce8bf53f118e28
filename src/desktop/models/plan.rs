//! Which model to load, and how.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::runtime::catalogue;
use crate::{EngineOptions, Error, Quant, Result};

/// The window's reply, and one for a client of the API.
const SEQUENCES: usize = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Its id.
    Hub(String),
    /// Its absolute path.
    Folder(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    pub source: Source,
    #[serde(with = "quant_name")]
    pub quant: Quant,
    /// In tokens.
    pub context: usize,
    /// Whether quantised weights are saved for the next time.
    pub keeps_copy: bool,
}

impl Source {
    /// What a user typed or pasted: a folder's path, a hub id, or the address of a model's page.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim().trim_matches('"');
        if let Some(page) = text.strip_prefix("https://huggingface.co/") {
            return Ok(Self::Hub(page.split(['/', '?', '#']).take(2).collect::<Vec<_>>().join("/")));
        }
        let in_home = Path::new(text).strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let path = in_home.unwrap_or_else(|| text.into());
        if path.exists() {
            Self::folder(&path)
        } else if crate::cli::looks_like_a_path(text) {
            Err(Error::request(format!("there is no folder {text:?}; give a folder, or a hub id such as owner/name")))
        } else {
            Ok(Self::Hub(text.into()))
        }
    }

    pub fn folder(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::io(path))?.components().as_path().to_owned();
        let unspellable = || Error::request(format!("the path {} is not Unicode; rename it", path.display()));
        Ok(Self::Folder(path.to_str().ok_or_else(unspellable)?.into()))
    }

    /// The id or the path.
    pub fn location(&self) -> &str {
        let (Self::Hub(location) | Self::Folder(location)) = self;
        location
    }

    pub fn name(&self) -> String {
        let last_part = || Path::new(self.location()).file_name().unwrap_or_default().to_string_lossy().into();
        self.entry().map_or_else(last_part, |entry| entry.name.clone())
    }

    pub fn entry(&self) -> Option<&'static catalogue::Entry> {
        super::library::CATALOGUE.iter().find(|entry| matches!(self, Self::Hub(id) if *id == entry.id))
    }
}

impl Plan {
    /// The sequences share the cache of one context, which is what the proposal counted.
    pub fn engine_options(&self) -> EngineOptions {
        let context = Some(self.context);
        EngineOptions { quant: self.quant, context, cache_tokens: context, ..engine_options() }
    }
}

/// What every model is inspected and loaded with.
pub fn engine_options() -> EngineOptions {
    EngineOptions { max_sequences: SEQUENCES, ..EngineOptions::default() }
}

pub(super) mod quant_name {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::Quant;

    pub fn serialize<S: Serializer>(quant: &Quant, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(quant)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Quant, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}
