//! Deserialises requests so that every error names the parameter that caused it.
//!
//! serde buffers the contents of tagged enums and flattened structs, and an error inside them loses its path. Request
//! types therefore are plain structs with a `type` field, and flatten only a map of the keys that they do not know.

use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::printable::printable;
use crate::{Error, RequestError, Result};

/// A JSON object, with its keys in the order in which they were written.
pub type Object = Map<String, Value>;

/// Deserialises a `T` from JSON text or from a [`Value`].
pub fn deserialize<'de, T: DeserializeOwned>(source: impl Deserializer<'de, Error = serde_json::Error>) -> Result<T> {
    serde_path_to_error::deserialize(source).map_err(|error| {
        let cause = error.inner();
        if !cause.is_data() {
            return invalid_json(cause);
        }
        let problem = problem_without_value(cause);
        match error.path().iter().next() {
            Some(_) => Error::invalid_param(printable(error.path()), problem),
            None => Error::request(format!("the request {problem}")),
        }
    })
}

/// Deserialises a request's body.
#[cfg(any(feature = "http", feature = "web"))]
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let body = replace_lone_surrogates(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
    let mut source = serde_json::Deserializer::from_slice(&body);
    let parsed = deserialize(&mut source)?;
    source.end().map_err(|cause| invalid_json(&cause))?;
    Ok(parsed)
}

/// Replaces each escape of half a surrogate pair by that of U+FFFD.
///
/// A JavaScript client leaves such a half when it cuts a tool's output in the middle of an emoji, and then sends it with
/// every later request. serde_json would refuse them all.
#[cfg(any(feature = "http", feature = "web"))]
fn replace_lone_surrogates(json: &[u8]) -> std::borrow::Cow<'_, [u8]> {
    use regex::bytes::{Captures, Regex};

    static ESCAPES: std::sync::LazyLock<Regex> = std::sync::LazyLock::new(|| {
        // Escaped backslashes and whole pairs are matched only so that the search passes over them.
        let pattern = r"(?-u)\\\\|\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|(\\u[dD][89a-fA-F][[:xdigit:]]{2})";
        Regex::new(pattern).expect("the pattern is valid")
    });
    ESCAPES.replace_all(json, |found: &Captures| match found.get(1) {
        Some(_) => br"\ufffd".to_vec(),
        None => found[0].to_vec(),
    })
}

fn invalid_json(cause: &serde_json::Error) -> Error {
    Error::request(format!("the request's body is not valid JSON: {cause}"))
}

/// Rewords serde's message. That quotes the value which it found, and a value may be part of a prompt, which must not
/// reach the log.
fn problem_without_value(cause: &serde_json::Error) -> String {
    let message = cause.to_string();
    let position = format!(" at line {} column {}", cause.line(), cause.column());
    let message = message.strip_suffix(&position).unwrap_or(&message);
    match message.rsplit_once(", expected ").map(|(_, expected)| expected) {
        Some("u32" | "u64" | "usize") => "must be a whole number that is not negative".into(),
        Some("i64" | "i128") => "must be a whole number".into(),
        Some("f32" | "f64") => "must be a number".into(),
        Some("a sequence") => "must be a list".into(),
        Some("a map") => "must be an object".into(),
        Some(expected) => format!("must be {expected}"),
        None => format!("is not understood: {}", printable(message)),
    }
}

/// The value of a parameter that must be present and not null.
pub fn required<T>(value: Option<T>, key: &str) -> Result<T> {
    value.ok_or_else(|| Error::invalid_param(key, "is missing"))
}

/// For `map_err`: says that the parameter which an error names is inside the one at `parent`.
pub fn inside(parent: impl fmt::Display) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Request(RequestError::InvalidParam { path, problem }) => {
            let separator = if path.is_empty() || path.starts_with('[') { "" } else { "." };
            Error::invalid_param(format!("{parent}{separator}{path}"), problem)
        }
        other => other,
    }
}

/// Deserialises the parameter `key`, which was kept as a [`Value`] because its type depends on another one.
pub fn from_value<T: DeserializeOwned>(value: Value, key: &str) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = if error.path().iter().next().is_some() { printable(error.path()) } else { String::new() };
        inside(key)(Error::invalid_param(path, problem_without_value(error.inner())))
    })
}

/// A parameter that is either a string, or a list or object `T`.
#[derive(Debug)]
pub enum StringOr<T> {
    String(String),
    Other(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for StringOr<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_any(StringOrVisitor(PhantomData))
    }
}

struct StringOrVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for StringOrVisitor<T> {
    type Value = StringOr<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string, or the list or object that the API allows there")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(StringOr::String(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        T::deserialize(SeqAccessDeserializer::new(items)).map(StringOr::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Self::Value, A::Error> {
        T::deserialize(MapAccessDeserializer::new(entries)).map(StringOr::Other)
    }
}
