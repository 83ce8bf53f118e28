//! Turns the bare text of a tagged argument into JSON, by the types that the tool's schema allows.

use std::collections::HashSet;

use serde_json::Value;

use super::json_reader::repaired;
use super::tool::resolve_reference;

/// How many references and members of unions are followed for one argument.
const MAX_SCHEMAS: usize = 256;

/// The JSON types that an argument may have. If none is set, the schema says nothing about the type.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ArgumentType {
    null: bool,
    boolean: bool,
    number: bool,
    string: bool,
    array: bool,
    object: bool,
    /// Whether a string is written as JSON, with quotes and escapes.
    is_quoted: bool,
}

impl ArgumentType {
    /// Reads the `schema` of one parameter within the schema `root` of a tool. `is_constrained` says that a grammar
    /// writes the call, which quotes every string that is not free text.
    pub fn new(schema: &Value, root: &Value, is_constrained: bool) -> Self {
        let mut allowed = Self { is_quoted: is_constrained && !is_free_text(schema), ..Self::default() };
        let mut unvisited = vec![schema];
        let mut visited = HashSet::new();
        while let Some(schema) = unvisited.pop().filter(|_| visited.len() < MAX_SCHEMAS) {
            if !visited.insert(std::ptr::from_ref(schema)) {
                continue;
            }
            let listed = |keyword| schema.get(keyword).map_or(&[][..], as_list);
            let named = listed("type").iter().filter_map(Value::as_str);
            let of_constants = listed("enum").iter().chain(schema.get("const")).map(type_name);
            for name in named.chain(of_constants) {
                if let Some(flag) = allowed.flag(name) {
                    *flag = true;
                }
            }
            if schema["nullable"] == true {
                allowed.null = true;
            }
            unvisited.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(listed).take(MAX_SCHEMAS));
            unvisited.extend(schema["$ref"].as_str().and_then(|reference| resolve_reference(root, reference)));
        }
        allowed
    }

    /// Whether a value that starts with `text` is a string whatever follows, so that it can be streamed.
    pub fn is_surely_string(self, text: &str) -> bool {
        let may_be_keyword = (self.null || self.boolean) && text.len() <= "false".len();
        self.string && !(may_be_keyword || self.number || self.array || self.object || self.is_quoted)
    }

    /// The JSON that `text` stands for. Text that fits no other allowed type is a string, with all its characters.
    pub fn to_json(mut self, text: &str) -> String {
        let trimmed = text.trim();
        let is_untyped = self == Self { is_quoted: self.is_quoted, ..Self::default() };
        let json = if self.string || is_untyped {
            // A string is a valid reading too, so nothing but exact JSON counts as something else. Templates print
            // scalars as Python does, and models follow them.
            let is_scalar_word = matches!(text, "True" | "False" | "None");
            if is_scalar_word { repaired(text) } else { Some(trimmed.into()) }
        } else if ["true", "false"].contains(&&*trimmed.to_ascii_lowercase()) {
            Some(trimmed.to_ascii_lowercase())
        } else {
            repaired(trimmed)
        };
        let is_allowed = |json: &String| match json.parse::<Value>() {
            Ok(Value::String(_)) => self.is_quoted,
            Ok(Value::Null | Value::Bool(_) | Value::Number(_)) if self.string && trimmed != text => false,
            Ok(value) => is_untyped || self.flag(type_name(&value)).is_some_and(|flag| *flag),
            Err(_) => false,
        };
        // The text is kept as it was written, since a round trip through f64 would change long numbers.
        json.into_iter().find(is_allowed).unwrap_or_else(|| Value::from(text).to_string())
    }

    fn flag(&mut self, type_name: &str) -> Option<&mut bool> {
        match type_name {
            "null" => Some(&mut self.null),
            "boolean" => Some(&mut self.boolean),
            "number" | "integer" => Some(&mut self.number),
            "string" => Some(&mut self.string),
            "array" => Some(&mut self.array),
            "object" => Some(&mut self.object),
            _ => None,
        }
    }
}

/// Whether `schema` takes any string and nothing else.
pub fn is_free_text(schema: &Value) -> bool {
    let limits = ["enum", "const", "pattern", "format", "minLength", "maxLength", "$ref", "allOf", "anyOf", "oneOf"];
    schema["type"] == "string" && limits.iter().all(|keyword| schema.get(keyword).is_none())
}

fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The name that a schema has for the type of `value`. An integer counts as a number.
pub fn type_name(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
