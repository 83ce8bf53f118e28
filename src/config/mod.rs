//! `config.json` and files like it.
//!
//! A model family reads its keys into a serde struct with [`Config::read`]. There are also getters for single keys.
//! Either way, an error names the file and the key.

mod fields;
mod python;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use fields::{Epsilon, LARGEST_SIZE, Positive, Size};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::printable::printable;

/// The name of the file that describes a model.
pub const CONFIG_FILE: &str = "config.json";
/// In the config of a multimodal model, this section describes the language model.
pub const TEXT_SECTION: &str = "text_config";

const LARGEST_FILE_BYTES: usize = 16 << 20;

/// A JSON object: a whole file, or a section of one. Clones share the entries.
#[derive(Clone, Debug)]
pub struct Config {
    file_name: String,
    own: Section,
    /// The entries of this section take the place of those in `own`.
    overlay: Option<Section>,
    /// Each pair holds a key's usual name and the name under which this file writes it.
    aliases: Vec<(&'static str, &'static str)>,
    /// These values stand in for absent keys.
    defaults: Arc<Map<String, Value>>,
}

#[derive(Clone, Debug)]
struct Section {
    /// The keys that lead to this section from the top of the file, each followed by a dot.
    prefix: String,
    entries: Arc<Map<String, Value>>,
}

impl Config {
    /// Parses a file as Python writes it, with its infinities and NaNs.
    pub fn parse(file_name: &str, bytes: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = bytes.as_ref();
        let damaged = |problem: String| Error::Checkpoint(format!("{file_name} {problem}"));
        if bytes.len() > LARGEST_FILE_BYTES {
            return Err(damaged(format!("has {} bytes; the limit is {LARGEST_FILE_BYTES}", bytes.len())));
        }
        match python::parse(bytes) {
            Ok(Value::Object(entries)) => Ok(Self::new(file_name, String::new(), entries)),
            Ok(_) => Err(damaged("does not hold a JSON object".into())),
            Err(cause) => Err(damaged(format!("is not valid JSON: {}", printable(cause)))),
        }
    }

    /// Takes the keys of a file that is not JSON.
    pub fn of_entries(file_name: &str, entries: Map<String, Value>) -> Self {
        Self::new(file_name, String::new(), entries)
    }

    fn new(file_name: &str, prefix: String, entries: Map<String, Value>) -> Self {
        let own = Section { prefix, entries: Arc::new(entries) };
        Self { file_name: file_name.into(), own, overlay: None, aliases: Vec::new(), defaults: Arc::default() }
    }

    /// Adds the entries of the object `defaults` as the values of absent keys. As in transformers, a key that is
    /// written as null is not absent. A later default replaces an earlier one.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let Value::Object(defaults) = defaults else { panic!("defaults are a JSON object") };
        let mut config = self.clone();
        Arc::make_mut(&mut config.defaults).extend(defaults);
        config
    }

    /// Lists the sizes and counts that the file leaves to their defaults.
    pub fn defaulted_sizes(&self) -> Vec<String> {
        let sizes = self.defaults.iter().filter(|(key, value)| value.is_u64() && !self.has(key));
        sizes.map(|(key, _)| key.clone()).collect()
    }

    /// Accepts other spellings of keys. Each list starts with the name under which the key is then read.
    pub fn with_aliases(&self, spellings: &[&[&'static str]]) -> Result<Self> {
        let mut config = self.clone();
        for keys in spellings {
            config = config.with_alias(keys[0], self.spelling(keys)?);
        }
        Ok(config)
    }

    /// Reads the key `usual` from the one that the file calls `written`.
    pub fn with_alias(mut self, usual: &'static str, written: &'static str) -> Self {
        self.aliases.push((usual, written));
        self
    }

    pub fn file_name(&self) -> &str {
        &self.file_name
    }

    /// Returns a config of the same file that has no keys.
    pub fn blank(&self) -> Self {
        Self::new(&self.file_name, String::new(), Map::new())
    }

    /// Lays `section`, which comes from the same file, over this config.
    pub fn overlaid(&self, section: &Self) -> Self {
        Self { overlay: Some(section.own.clone()), ..self.clone() }
    }

    /// Returns the section that holds `key`, or would hold it, and the name that the key has there.
    fn locate<'a>(&self, key: &'a str) -> (&Section, &'a str) {
        let name = self.aliases.iter().find(|(usual, _)| *usual == key).map_or(key, |(_, written)| written);
        match &self.overlay {
            Some(overlay) if overlay.entries.contains_key(name) => (overlay, name),
            _ => (&self.own, name),
        }
    }

    /// Returns what the file writes for `key`, which may be null.
    fn written(&self, key: &str) -> Option<&Value> {
        let (section, name) = self.locate(key);
        section.entries.get(name)
    }

    /// Returns the value of `key` or its default, unless that is null.
    fn value(&self, key: &str) -> Option<&Value> {
        self.written(key).or_else(|| self.defaults.get(key)).filter(|value| !value.is_null())
    }

    /// Whether the file writes `key` at all, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.written(key).is_some()
    }

    /// Returns the value of `key`, unless it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.value(key).map(T::deserialize).transpose();
        value.map_err(|cause| self.refuse(key, format!("is not understood: {cause}")))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    /// Reads a required [`Size`].
    pub fn size(&self, key: &str) -> Result<u32> {
        let size = Size::<LARGEST_SIZE>::from_json(&self.require(key)?);
        size.map(Size::get).map_err(|problem| self.refuse(key, problem))
    }

    pub fn size_or(&self, key: &str, default: u32) -> Result<u32> {
        if self.value(key).is_some() { self.size(key) } else { Ok(default) }
    }

    /// Reads a number or a list of numbers, each of which is a size or 0.
    pub fn size_list(&self, key: &str) -> Result<Option<Vec<u32>>> {
        let is_list = self.value(key).is_some_and(Value::is_array);
        let sizes = if is_list { self.get(key)? } else { self.get(key)?.map(|size| vec![size]) };
        if sizes.iter().flatten().any(|size| *size > LARGEST_SIZE) {
            return Err(self.refuse(key, format!("must be at most {LARGEST_SIZE}")));
        }
        Ok(sizes)
    }

    /// Returns the spelling of a key that has a value, or else the first. Two that disagree are refused.
    pub fn spelling<'a>(&self, keys: &[&'a str]) -> Result<&'a str> {
        let mut given = keys.iter().filter_map(|key| Some((*key, self.written(key).filter(|it| !it.is_null())?)));
        let Some((key, value)) = given.next() else {
            // A null also counts as written, since it keeps the default away.
            return Ok(keys.iter().copied().find(|key| self.has(key)).unwrap_or(keys[0]));
        };
        match given.find(|(_, other)| *other != value) {
            Some((other_key, other)) => Err(self.refuse(key, format!("is {value}, but `{other_key}` is {other}"))),
            None => Ok(key),
        }
    }

    /// Returns the object under `key`, unless that is absent, null or false.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        match self.value(key) {
            None | Some(Value::Bool(false)) => Ok(None),
            Some(value) => self.child(self.path(key), value).map(Some),
        }
    }

    /// Returns the list of objects under `key`, unless that is absent or null.
    pub fn sections(&self, key: &str) -> Result<Option<Vec<Self>>> {
        let Some(values) = self.get::<Vec<Value>>(key)? else { return Ok(None) };
        let child = |(index, value)| self.child(format!("{}.{index}", self.path(key)), value);
        values.iter().enumerate().map(child).collect::<Result<_>>().map(Some)
    }

    /// Lists the section's own entries, in the file's order.
    pub fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.own.entries.iter()
    }

    fn child(&self, path: String, value: &Value) -> Result<Self> {
        match value {
            Value::Object(entries) => Ok(Self::new(&self.file_name, path + ".", entries.clone())),
            _ => Err(self.refuse_path(&path, format!("must be an object, not {value}"))),
        }
    }

    /// Returns `key` as it is reached from the top of the file.
    pub fn path(&self, key: &str) -> String {
        let (section, name) = self.locate(key);
        format!("{}{name}", section.prefix)
    }

    /// Makes an error about `key`. `problem` continues a sentence that starts with the key, and may quote the file.
    pub fn refuse(&self, key: &str, problem: impl Into<String>) -> Error {
        self.refuse_path(&self.path(key), problem.into())
    }

    fn refuse_path(&self, path: &str, problem: String) -> Error {
        let (key, problem) = (printable(path), printable(problem));
        if self.file_name == CONFIG_FILE {
            Error::Config { key, problem }
        } else {
            Error::Checkpoint(format!("{}: `{key}` {problem}", self.file_name))
        }
    }

    pub fn set(&mut self, key: &str, value: Value) {
        Arc::make_mut(&mut self.own.entries).insert(key.into(), value);
    }

    #[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
    pub fn remove(&mut self, key: &str) {
        Arc::make_mut(&mut self.own.entries).shift_remove(key);
    }
}

impl From<Config> for Value {
    fn from(config: Config) -> Self {
        Self::Object(Arc::unwrap_or_clone(config.own.entries))
    }
}
