//! The tools of a responses request. Templates know only of plain functions, so the other kinds become functions.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::protocol::blocks::append_paragraph;
use crate::protocol::json::{Object, from_value, inside, required};
use crate::protocol::output_constraints::qualified_name;
use crate::{Error, Result};

/// A custom tool takes free text. As a function it has this one argument, which is a string.
pub const CUSTOM_ARGUMENT: &str = "input";

/// The tools that the model is offered.
#[derive(Debug, Default)]
pub struct Tools {
    /// They are in the shape of chat completions.
    pub functions: Vec<Value>,
    /// How the client declared each function, by the name that the model sees.
    pub declared: HashMap<String, Declared>,
}

#[derive(Clone, Debug)]
pub struct Declared {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

impl Tools {
    /// Adds the tools in a parameter `tools`, which belong to `namespace` if there is one.
    pub fn add(&mut self, tools: Vec<Object>, namespace: Option<&str>) -> Result<()> {
        for (index, tool) in tools.into_iter().enumerate() {
            self.add_one(tool, namespace).map_err(inside(format_args!("tools[{index}]")))?;
        }
        Ok(())
    }

    fn add_one(&mut self, mut tool: Object, namespace: Option<&str>) -> Result<()> {
        let kind: String = from_value(required(tool.shift_remove("type"), "type")?, "type")?;
        if !["function", "custom", "namespace"].contains(&kind.as_str()) {
            // The others, such as web search, run on OpenAI's servers. Agents list them in every request, and work as
            // well without. A `tool_choice` that names one is refused.
            return Ok(());
        }
        let name: String = from_value(required(tool.get("name").cloned(), "name")?, "name")?;
        let shown_name = qualified_name(namespace, &name);
        if kind == "namespace" {
            if namespace.is_some() {
                return Err(Error::invalid_param("type", "is a namespace inside a namespace"));
            }
            let members = from_value(required(tool.shift_remove("tools"), "tools")?, "tools")?;
            return self.add(members, Some(&name));
        }

        let is_custom = kind == "custom";
        let mut function = if is_custom { custom_as_function(&tool) } else { Value::Object(tool) };
        function["name"] = shown_name.as_str().into();
        let declared = Declared { name, namespace: namespace.map(String::from), is_custom };
        // A tool search may load a tool that the request also lists.
        if self.declared.insert(shown_name, declared).is_none() {
            self.functions.push(json!({"type": "function", "function": function}));
        }
        Ok(())
    }
}

/// The model is shown a custom tool's grammar, but is not held to it.
fn custom_as_function(tool: &Object) -> Value {
    let mut description = tool.get("description").and_then(Value::as_str).unwrap_or_default().to_owned();
    if let Some(grammar) = tool.get("format").and_then(|format| format["definition"].as_str()) {
        append_paragraph(&mut description, &format!("`{CUSTOM_ARGUMENT}` must follow this grammar:\n{grammar}"));
    }
    let parameters =
        json!({"type": "object", "properties": {CUSTOM_ARGUMENT: {"type": "string"}}, "required": [CUSTOM_ARGUMENT]});
    json!({"name": null, "description": description, "parameters": parameters})
}
