//! The JSON of a conversation. What an app stores and what it exports are the same text.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::{Map, Value};

use super::{ChangeTimes, Conversation, Style, version_1};
use crate::printable::printable;

/// The version rises whenever an older release would misread or lose something.
const VERSION: u64 = 2;

impl Conversation {
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct File<'a> {
            version: u64,
            #[serde(flatten)]
            contents: &'a Conversation,
        }
        // What is left of a deleted conversation holds none of its words. Any other copy's title and style are later.
        let remains = (self.is_blank() && !self.deleted.is_empty()).then(|| Self {
            title: String::new(),
            style: Style::default(),
            changed: ChangeTimes { title: 0, style: 0, ..self.changed },
            ..self.clone()
        });
        let file = File { version: VERSION, contents: remains.as_ref().unwrap_or(self) };
        serde_json::to_string_pretty(&file).expect("every key is a string") + "\n"
    }

    /// Reads a file, as [`Self::from_json`] does.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn read(path: &std::path::Path) -> crate::Result<Self> {
        // Opening a pipe would wait for ever.
        let refuse = |problem: &str| crate::Error::request(format!("{} {problem}", path.display()));
        if !path.metadata().map_err(crate::Error::io(path))?.is_file() {
            return Err(refuse("is not a file"));
        }
        Self::from_json(&std::fs::read_to_string(path).map_err(crate::Error::io(path))?)
            .map_err(|problem| refuse(&problem))
    }

    /// Reads any version, from either app. An error is the rest of a sentence that starts with the file's name.
    pub fn from_json(text: &str) -> Result<Self, String> {
        let damaged = |cause: String| format!("is damaged ({})", printable(cause));
        let mut fields: Map<String, Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| damaged(cause.to_string()))?;
        let conversation = match fields.remove("version").as_ref().and_then(Value::as_u64) {
            Some(1) => version_1::read(fields),
            Some(VERSION) => serde_json::from_value(fields.into()).map_err(|cause| cause.to_string()),
            Some(version @ 3..) => {
                return Err(format!("has version {version}, and this release reads up to {VERSION}; update warpweft"));
            }
            _ => Err("it has no version".into()),
        };
        conversation.and_then(Self::checked).map_err(damaged)
    }

    /// Checks what the types alone do not ensure.
    fn checked(mut self) -> Result<Self, String> {
        // The id becomes the name of a file.
        let is_plain = self.id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if !is_plain || !(1..=64).contains(&self.id.len()) {
            return Err("its id is not 1 to 64 letters, digits and hyphens".into());
        }
        self.turns.sort_by_key(|turn| turn.created);
        let mut ages = HashMap::new();
        for turn in &self.turns {
            if turn.parent.as_ref().is_some_and(|parent| ages.get(parent).is_none_or(|age| *age >= turn.created)) {
                return Err("it points to a turn that is not there".into());
            }
            if ages.insert(&turn.id, turn.created).is_some() {
                return Err("two of its turns have the same id".into());
            }
        }
        if self.current.as_ref().is_some_and(|current| !ages.contains_key(current)) {
            return Err("it points to a turn that is not there".into());
        }
        self.current = self.current.clone().or_else(|| self.latest_after(None));
        Ok(self)
    }
}
