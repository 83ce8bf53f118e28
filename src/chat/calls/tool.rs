//! The tools that a request offers, and the limits on them.

use std::sync::Arc;

use serde_json::{Value, json};

use super::cursor::MAX_NAME_BYTES;
use crate::{Error, Result};

/// The most tools that a request may offer.
const MAX_TOOLS: usize = 4096;

/// The most JSON that all tools together, or the schema of an answer, may consist of.
const MAX_JSON_BYTES: usize = 8 << 20;

/// How deep the objects and arrays of a tool or a schema may nest. Cloning, printing and rendering JSON all recurse,
/// and llguidance reads a schema with serde_json, which stops at 128 levels.
const MAX_JSON_DEPTH: usize = 100;

/// A function that the model may call.
#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether its calls have to follow the schema, even if none is forced.
    pub strict: bool,
    /// Its position in the request's `tools`, for messages.
    #[cfg_attr(not(feature = "grammar"), allow(dead_code))]
    pub index: usize,
}

/// The decoders and matchers of one request share its tools.
pub type Tools = Arc<[Tool]>;

impl Tool {
    /// Reads the `tools` of an OpenAI request. Sizes are checked before anything is copied.
    pub fn read_all(entries: &[Value]) -> Result<Vec<Self>> {
        if entries.len() > MAX_TOOLS {
            return Err(Error::invalid_param("tools", format!("are {}; the limit is {MAX_TOOLS}", entries.len())));
        }
        check_json_size(entries).map_err(|problem| Error::invalid_param("tools", format!("are {problem}")))?;
        entries.iter().enumerate().map(|(index, entry)| Self::read(index, entry)).collect()
    }

    fn read(index: usize, entry: &Value) -> Result<Self> {
        let refuse = |problem: &str| Err(Error::invalid_param(format!("tools[{index}]"), problem));
        let function = entry.get("function").unwrap_or(entry);
        let name = function["name"].as_str().unwrap_or_default();
        if name.is_empty() || entry.get("type").is_some_and(|kind| kind != "function") {
            return refuse("must be a function with a name");
        }
        if name.len() > MAX_NAME_BYTES || name.contains(ends_name) || name.trim() != name {
            return refuse(&format!(
                "must have a name of up to {MAX_NAME_BYTES} bytes without `<`, `>`, `{{`, line breaks or outer spaces"
            ));
        }
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}, "additionalProperties": false}),
            schema if schema.is_object() => schema.clone(),
            _ => return refuse("must have a JSON schema for `parameters`"),
        };
        parameters["type"] = "object".into();
        Ok(Self { name: name.into(), parameters, strict: function["strict"] == true, index })
    }

    /// The schemas of the declared parameters, by name. Some generators put the whole schema behind a reference.
    pub fn properties(&self) -> Option<&serde_json::Map<String, Value>> {
        self.keyword("properties")?.as_object()
    }

    /// The names of the parameters that a call must have.
    pub fn required(&self) -> impl Iterator<Item = &str> {
        self.keyword("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    fn keyword(&self, keyword: &str) -> Option<&Value> {
        let root = &self.parameters;
        root.get(keyword).or_else(|| resolve_reference(root, root["$ref"].as_str()?)?.get(keyword))
    }
}

/// Whether `character` cannot be part of a function's name in a tagged call.
pub(super) fn ends_name(character: char) -> bool {
    matches!(character, '<' | '>' | '{' | '\n')
}

/// The schema that a `$ref` such as `#/$defs/name` points to within `root`.
pub fn resolve_reference<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    match reference.strip_prefix('#')? {
        "/" => Some(root),
        pointer => root.pointer(pointer),
    }
}

/// Refuses JSON that is too large or too deep, with words that can follow "is" or "are". It does not recurse.
pub fn check_json_size(values: &[Value]) -> Result<(), String> {
    let mut bytes = 0;
    let mut unvisited: Vec<(&Value, usize)> = values.iter().map(|value| (value, 1)).collect();
    while let Some((value, depth)) = unvisited.pop() {
        // Every value takes at least one character and a separator.
        bytes += 2;
        match value {
            Value::String(text) => bytes += text.len(),
            Value::Array(items) => unvisited.extend(items.iter().map(|item| (item, depth + 1))),
            Value::Object(members) => {
                bytes += members.keys().map(|key| key.len() + 3).sum::<usize>();
                unvisited.extend(members.values().map(|member| (member, depth + 1)));
            }
            _ => {}
        }
        if depth > MAX_JSON_DEPTH {
            return Err(format!("nested too deeply; the limit is {MAX_JSON_DEPTH} levels of JSON"));
        }
        if bytes > MAX_JSON_BYTES {
            return Err(format!("too large; the limit is {} MiB of JSON", MAX_JSON_BYTES >> 20));
        }
    }
    Ok(())
}
