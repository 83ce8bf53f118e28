//! What a tool's schema says about its arguments' types.

use serde_json::{Value, json};

use crate::{Error, Result};

/// How many references and unions are followed for one argument.
const MOST_SCHEMAS: usize = 256;

#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments.
    pub parameters: Value,
    /// Whether its calls have to follow the schema, even if none is forced.
    pub strict: bool,
}

impl Tool {
    /// From an entry of an OpenAI request's `tools`.
    pub fn read(entry: &Value) -> Result<Self> {
        let function = entry.get("function").unwrap_or(entry);
        let name = function["name"].as_str().filter(|name| !name.is_empty());
        let name = name.filter(|_| entry.get("type").is_none_or(|kind| kind == "function"));
        let refuse = |problem| Error::request(format!("each of the request's `tools` {problem}"));
        let mut parameters = match &function["parameters"] {
            Value::Null => json!({"properties": {}, "additionalProperties": false}),
            schema if schema.is_object() => schema.clone(),
            _ => return Err(refuse("must have a JSON schema for `parameters`")),
        };
        parameters["type"] = "object".into();
        let name = name.ok_or_else(|| refuse("must be a function with a name"))?.into();
        Ok(Self { name, parameters, strict: function["strict"] == true })
    }

    /// The schema of one argument, with the definitions that it may refer to; null if there is none.
    pub fn argument(&self, key: &str) -> Value {
        let mut schema = self.parameters["properties"][key].clone();
        if let Some(schema) = schema.as_object_mut() {
            let definitions = ["$defs", "definitions"].map(|key| Some((key.into(), self.parameters.get(key)?.clone())));
            schema.extend(definitions.into_iter().flatten());
        }
        schema
    }
}

/// Whether it takes any string and nothing else.
pub fn is_free_text(schema: &Value) -> bool {
    let limits = ["enum", "const", "pattern", "format", "minLength", "maxLength", "$ref", "allOf", "anyOf", "oneOf"];
    schema["type"] == "string" && limits.iter().all(|key| schema.get(key).is_none())
}

/// The value that `text` stands for. What fits no other type that the schema allows stays a string.
pub fn typed(text: &str, schema: &Value) -> Value {
    let parsed = match text.trim() {
        // Templates print scalars as Python does, and models follow.
        "True" => Ok(true.into()),
        "False" => Ok(false.into()),
        "None" => Ok(Value::Null),
        json => serde_json::from_str(json),
    };
    let allowed = types(schema);
    parsed.ok().filter(|value| allowed.is_empty() || allowed.contains(&type_of(value))).unwrap_or_else(|| text.into())
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn types(root: &Value) -> Vec<&str> {
    fn listed(value: &Value) -> &[Value] {
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
    }
    let (mut types, mut schemas) = (Vec::new(), vec![root]);
    for _ in 0..MOST_SCHEMAS {
        let Some(schema) = schemas.pop() else { break };
        let named = listed(&schema["type"]).iter().filter_map(Value::as_str);
        types.extend(named.map(|name| if name == "integer" { "number" } else { name }));
        types.extend(
            schema
                .get("enum")
                .map_or(&[][..], listed)
                .iter()
                .chain(schema.get("const"))
                .map(|it| -> &str { type_of(it) }),
        );
        schemas.extend(["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema.get(key)).flat_map(listed));
        schemas.extend(schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
    }
    types
}
