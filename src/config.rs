//! `config.json` and files like it, with getters whose errors name the key.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::printable::printable;

/// The name of the file that describes a model.
pub const CONFIG_FILE: &str = "config.json";

const LARGEST_FILE_BYTES: usize = 16 << 20;

/// Every whole number up to this one is exact in an f32, and the product of two fits a u64 with room to spare.
const LARGEST_SIZE: u32 = 1 << 24;

/// A JSON object: a whole file, or a section of one.
#[derive(Clone, Debug)]
pub struct Config {
    file_name: String,
    /// The keys that lead to this section, each followed by a dot.
    prefix: String,
    /// The prefixes of the entries that another section has laid over this one.
    overlaid_prefixes: BTreeMap<String, String>,
    entries: Map<String, Value>,
}

impl Config {
    /// Reads JSON as Python writes it. `Infinity` becomes a number that is infinite as an f32. `NaN` becomes a string,
    /// so that it is an error only where a number is asked for.
    pub fn parse(file_name: &str, bytes: impl AsRef<[u8]>) -> Result<Self> {
        let bytes = bytes.as_ref();
        let damaged = |problem: String| Error::Checkpoint(format!("{file_name} {problem}"));
        if bytes.len() > LARGEST_FILE_BYTES {
            return Err(damaged(format!("has {} bytes; the limit is {LARGEST_FILE_BYTES}", bytes.len())));
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match serde_json::from_slice(&without_python_constants(text)) {
            Ok(Value::Object(entries)) => Ok(Self {
                file_name: file_name.into(),
                prefix: String::new(),
                overlaid_prefixes: BTreeMap::new(),
                entries,
            }),
            Ok(_) => Err(damaged("does not hold a JSON object".into())),
            Err(cause) => Err(damaged(format!("is not valid JSON: {}", printable(cause)))),
        }
    }

    /// The value of `key`, unless it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.entries.get(key).filter(|value| !value.is_null());
        value.map(T::deserialize).transpose().map_err(|cause| self.refuse(key, format!("is not understood: {cause}")))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refuse(key, "is missing"))
    }

    /// For a key that has a default in some families only.
    pub fn or_required<T: DeserializeOwned>(&self, key: &str, default: Option<T>) -> Result<T> {
        default.map_or_else(|| self.require(key), |default| self.or(key, default))
    }

    /// A count or a width: a whole number from 1 to 2²⁴.
    pub fn size(&self, key: &str) -> Result<u32> {
        let value: Value = self.require(key)?;
        match value.as_f64() {
            Some(size) if size.fract() == 0.0 && (1.0..=f64::from(LARGEST_SIZE)).contains(&size) => Ok(size as u32),
            _ => Err(self.refuse(key, format!("must be a whole number from 1 to {LARGEST_SIZE}, not {value}"))),
        }
    }

    pub fn size_or(&self, key: &str, default: u32) -> Result<u32> {
        if self.entries.get(key).is_none_or(Value::is_null) { Ok(default) } else { self.size(key) }
    }

    pub fn size_or_required(&self, key: &str, default: Option<u32>) -> Result<u32> {
        default.map_or_else(|| self.size(key), |default| self.size_or(key, default))
    }

    /// A size that a kernel sets a limit to.
    pub fn size_within(&self, key: &str, default: u32, most: u32) -> Result<u32> {
        let size = self.size_or(key, default)?;
        if size <= most { Ok(size) } else { Err(self.refuse(key, format!("is {size}; it must be at most {most}"))) }
    }

    /// A size that kernels work on in quads.
    pub fn multiple_of_4(&self, key: &str, default: u32, most: u32) -> Result<u32> {
        let size = self.size_within(key, default, most)?;
        if size.is_multiple_of(4) {
            Ok(size)
        } else {
            Err(self.refuse(key, format!("is {size}; it must be a multiple of 4")))
        }
    }

    /// A number or a list of numbers, each a size or 0.
    pub fn size_list(&self, key: &str) -> Result<Option<Vec<u32>>> {
        let is_list = self.entries.get(key).is_some_and(Value::is_array);
        let sizes = if is_list { self.get(key)? } else { self.get(key)?.map(|size| vec![size]) };
        if sizes.iter().flatten().any(|size| *size > LARGEST_SIZE) {
            return Err(self.refuse(key, format!("must be at most {LARGEST_SIZE}")));
        }
        Ok(sizes)
    }

    /// Which spelling of a key has a value; the first, if none has. Two that disagree are refused.
    pub fn spelling<'a>(&self, keys: &[&'a str]) -> Result<&'a str> {
        let mut given = keys.iter().filter_map(|key| Some((*key, self.entries.get(*key).filter(|it| !it.is_null())?)));
        let Some((key, value)) = given.next() else { return Ok(keys[0]) };
        match given.find(|(_, other)| *other != value) {
            Some((other_key, other)) => Err(self.refuse(key, format!("is {value}, but `{other_key}` is {other}"))),
            None => Ok(key),
        }
    }

    /// Whether `key` is written at all, even as null.
    pub fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    /// The object under `key`, unless that is absent, null or false.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        match self.entries.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => Ok(None),
            Some(value) => self.child(self.path(key), value).map(Some),
        }
    }

    /// The list of objects under `key`, unless that is absent or null.
    pub fn sections(&self, key: &str) -> Result<Option<Vec<Self>>> {
        let Some(values) = self.get::<Vec<Value>>(key)? else { return Ok(None) };
        let child = |(index, value)| self.child(format!("{}.{index}", self.path(key)), value);
        values.iter().enumerate().map(child).collect::<Result<_>>().map(Some)
    }

    /// This section with the entries of `other`, a section of the same file, in place of its own. Errors name a key
    /// where it is written.
    pub fn overlaid(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.entries.extend(other.entries.clone());
        both.overlaid_prefixes.extend(other.entries.keys().map(|key| (key.clone(), other.prefix_of(key).into())));
        both
    }

    fn child(&self, path: String, value: &Value) -> Result<Self> {
        let Value::Object(entries) = value else {
            return Err(self.refuse_path(&path, format!("must be an object, not {value}")));
        };
        let (file_name, entries) = (self.file_name.clone(), entries.clone());
        Ok(Self { file_name, prefix: path + ".", overlaid_prefixes: BTreeMap::new(), entries })
    }

    fn prefix_of(&self, key: &str) -> &str {
        self.overlaid_prefixes.get(key).unwrap_or(&self.prefix)
    }

    /// `key` as it is reached from the top of the file.
    fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix_of(key))
    }

    /// An error about `key`. `problem` continues a sentence that starts with the key, and may quote the file.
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
        self.entries.insert(key.into(), value);
    }
}

impl From<Config> for Value {
    fn from(config: Config) -> Self {
        Self::Object(config.entries)
    }
}

/// Replaces the bare words `Infinity` and `NaN`, outside strings, with JSON.
fn without_python_constants(mut text: &[u8]) -> Vec<u8> {
    let mut json = Vec::with_capacity(text.len());
    let mut in_string = false;
    while let Some(&first) = text.first() {
        let (taken, replacement): (usize, &[u8]) = match first {
            b'\\' if in_string && text.len() > 1 => (2, &text[..2]),
            b'I' if !in_string && text.starts_with(b"Infinity") => (8, b"1e308"),
            b'N' if !in_string && text.starts_with(b"NaN") => (3, b"\"NaN\""),
            _ => (1, &text[..1]),
        };
        in_string ^= first == b'"';
        json.extend_from_slice(replacement);
        text = &text[taken..];
    }
    json
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::weights::{message, seeded};

    fn config(text: &str) -> Config {
        Config::parse(CONFIG_FILE, text).unwrap()
    }

    #[test]
    fn reads_what_python_writes() {
        let config = config("\u{feff}{\"limit\": [-Infinity, Infinity], \"eps\": NaN, \"note\": \"\\\" NaN\"}");
        assert_eq!(config.require::<[f32; 2]>("limit").unwrap(), [f32::NEG_INFINITY, f32::INFINITY]);
        assert_eq!(config.require::<String>("note").unwrap(), "\" NaN");
        assert!(message(config.or("eps", 1e-5)).contains("`eps`"));
    }

    #[test]
    fn null_is_absent_to_all_but_has() {
        let config = config(r#"{"a": null, "b": false}"#);
        assert!(config.has("a") && !config.has("c"));
        assert_eq!(config.or("a", 3).unwrap(), 3);
        assert_eq!(config.size_or("a", 5).unwrap(), 5);
        assert!(config.section("a").unwrap().is_none() && config.section("b").unwrap().is_none());
        assert_eq!(message(config.size("a")), "config.json: `a` is missing");
    }

    #[test]
    fn sizes_are_whole_and_in_range() {
        let size = |value: &str| config(&format!("{{\"n\": {value}}}")).size_or("n", 1);
        assert_eq!(size("64.0").unwrap(), 64);
        assert_eq!(size("16777216").unwrap(), 1 << 24);
        for value in ["0", "-1", "1.5", "16777217", "\"8\"", "true", "Infinity"] {
            assert!(message(size(value)).contains("`n` must be a whole number"), "{value}");
        }
    }

    #[test]
    fn errors_name_the_file_and_the_dotted_key() {
        let inner = config(r#"{"a": {"b": {"c": "x"}}}"#).section("a").unwrap().unwrap().section("b").unwrap().unwrap();
        assert!(matches!(inner.get::<f32>("c"), Err(Error::Config { key, .. }) if key == "a.b.c"));
        assert!(message(inner.section("c")).contains("must be an object"));
        let other = Config::parse("generation_config.json", "{}").unwrap();
        assert_eq!(message(other.size("top_k")), "generation_config.json: `top_k` is missing");
    }

    #[test]
    fn an_overlaid_key_is_named_where_it_is_written() {
        let top = config(r#"{"a": 1, "b": "x", "c": 3, "blocks": [{}, {"a": "y", "c": 4}], "odd": [{}, 2]}"#);
        let block = top.overlaid(&top.sections("blocks").unwrap().unwrap()[1]);
        assert_eq!(block.get::<Value>("c").unwrap(), Some(json!(4)));
        assert!(message(block.size("a")).contains("`blocks.1.a`") && message(block.size("b")).contains("`b`"));
        assert!(top.sections("absent").unwrap().is_none());
        assert!(message(top.sections("odd")).contains("`odd.1` must be an object"));
        assert!(message(top.sections("a")).contains("`a` is not understood"));
    }

    #[test]
    fn refuses_other_files() {
        assert!(message(Config::parse(CONFIG_FILE, "[1]")).contains("JSON object"));
        assert!(message(Config::parse(CONFIG_FILE, "{\"a\\")).contains("not valid JSON"));
        assert!(message(Config::parse(CONFIG_FILE, "[".repeat(10_000))).contains("not valid JSON"));
        assert!(message(Config::parse(CONFIG_FILE, vec![b' '; LARGEST_FILE_BYTES + 1])).contains("limit"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn strings_survive_and_reach_messages_escaped(text in r#"(NaN|Infinity|["\\\x00-\x1fé ]){0,8}"#) {
            let config = config(&json!({ "text": text }).to_string());
            prop_assert_eq!(&config.require::<String>("text").unwrap(), &text);
            prop_assert!(!config.refuse(&text, text.clone()).to_string().contains(char::is_control));
        }
    }
}
