//! The parameters that constrain a reply: a JSON schema for the answer, and which tools to call.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Value, json};

use super::json::{StringOr, required};
use crate::chat::ToolChoice;
use crate::{Error, Result};

/// OpenAI's `response_format` and `text.format`, and Anthropic's `output_config.format`.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct ResponseFormat {
    #[serde(rename = "type")]
    kind: Option<FormatKind>,
    schema: Option<Value>,
    /// Chat completions keep the schema one level down.
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
struct NamedSchema {
    schema: Option<Value>,
}

impl ResponseFormat {
    /// The schema that the answer must follow, if there is one.
    pub fn into_schema(self) -> Result<Option<Value>> {
        let schema = self.schema.or(self.json_schema.and_then(|named| named.schema));
        match self.kind {
            None if schema.is_some() => Err(Error::invalid_param("type", "is missing")),
            None | Some(FormatKind::Text) => Ok(None),
            Some(FormatKind::JsonObject) => Ok(Some(schema.unwrap_or_else(|| json!({"type": "object"})))),
            Some(FormatKind::JsonSchema) => required(schema, "json_schema.schema").map(Some),
        }
    }
}

/// OpenAI's `tool_choice` as an object. Chat completions nest what responses give directly.
#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct ToolChoiceObject {
    #[serde(rename = "type")]
    kind: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    function: Option<Box<ToolChoiceObject>>,
    /// The subset of the tools in a choice of the type `allowed_tools`.
    tools: Option<Vec<ToolChoiceObject>>,
    mode: Option<String>,
    allowed_tools: Option<Box<ToolChoiceObject>>,
}

impl ToolChoiceObject {
    fn tool_name(self) -> Option<String> {
        match self.function {
            Some(nested) => nested.tool_name(),
            None => self.name.map(|name| qualified_name(self.namespace.as_deref(), &name)),
        }
    }
}

/// The name under which the model sees a function of a namespace.
pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{namespace}__{name}"),
        None => name.into(),
    }
}

/// Reads OpenAI's `tool_choice`, and removes from `tools` those that it does not allow.
pub fn tool_choice(choice: Option<StringOr<ToolChoiceObject>>, tools: &mut Vec<Value>) -> Result<ToolChoice> {
    let unsupported =
        || Error::invalid_param("tool_choice", "must be auto, none, required, allowed_tools or a function");
    let mode = match choice {
        None => return Ok(ToolChoice::Auto),
        Some(StringOr::String(mode)) => mode,
        Some(StringOr::Other(mut choice)) => match choice.kind.as_deref() {
            Some("function" | "custom") => return choice.tool_name().map(ToolChoice::Named).ok_or_else(unsupported),
            Some("allowed_tools") => {
                let subset = choice.allowed_tools.take().map_or(choice, |nested| *nested);
                let allowed = required(subset.tools, "tool_choice.tools")?;
                let allowed: HashSet<String> = allowed.into_iter().filter_map(ToolChoiceObject::tool_name).collect();
                tools.retain(|tool| tool["function"]["name"].as_str().is_some_and(|name| allowed.contains(name)));
                subset.mode.unwrap_or_else(|| "auto".into())
            }
            _ => return Err(unsupported()),
        },
    };
    match mode.as_str() {
        "auto" => Ok(ToolChoice::Auto),
        "none" => Ok(ToolChoice::None),
        "required" | "any" => Ok(ToolChoice::Required),
        _ => Err(unsupported()),
    }
}
