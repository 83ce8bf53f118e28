//! The grammar of arguments in Gemma 4's notation, such as `{days:2,place:<|"|>Zürich<|"|>}`.
//!
//! llguidance compiles a schema only to JSON, so the common keywords are translated here. A value with any other, such
//! as a `pattern` or an `allOf`, is left to llguidance and written as JSON, which the parser reads in the same places.
//! So the whole schema holds either way. Keys come in alphabetical order, as the template shows them to the model.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::{Writer, literal, text_without};
use crate::chat::calls::{RAW_QUOTE, Tool, ends_bare_key, type_name};
use crate::chat::grammar::limits::MAX_MINIMUM_COUNT;
use crate::chat::grammar::schema::definition_number;

// The names of the rules that `any_bare_arguments` adds.
const ANY_VALUE: &str = "any_value";
const ANY_OBJECT: &str = "any_object";
const ANY_KEY: &str = "ANY_KEY";
const ANY_STRING: &str = "ANY_STRING";

const INTEGER: &str = "/-?(0|[1-9][0-9]*)/";
const NUMBER: &str = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/";

const TYPES: [&str; 6] = ["object", "array", "string", "number", "boolean", "null"];
const APPLICATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// A longer key is quoted, since the parser looks only so far for a colon.
const MAX_BARE_KEY_BYTES: usize = 128;

impl Writer<'_> {
    /// Any object. This also adds the rules that the translations of all schemas share, so it comes before them, once.
    pub(super) fn any_bare_arguments(&mut self) -> String {
        let quote = literal(RAW_QUOTE);
        self.rules.extend([
            format!(r#"{ANY_KEY}: /[^\s:,{{}}\[\]<"'][^:,{{}}\[\]<"\n]{{0,63}}:/"#),
            format!("{ANY_STRING}: {quote} ({}) {quote}", text_without(RAW_QUOTE)),
            format!("{ANY_OBJECT}: {}", map_of(ANY_VALUE)),
            format!(
                r#"{ANY_VALUE}: {ANY_OBJECT} | {} | {ANY_STRING} | {NUMBER} | "true" | "false" | "null""#,
                list_of(ANY_VALUE, 0, None)
            ),
        ]);
        ANY_OBJECT.into()
    }

    /// The arguments of a call that follow the tool's schema. An error continues a sentence about the schema.
    pub(super) fn bare_arguments(&mut self, tool: &Tool) -> Result<String, String> {
        let root = self.schemas.prepare(&tool.parameters, &tool.parameters, tool.strict)?;
        let prefix = format!("definition_{}", tool.index);
        let mut translator = Translator { writer: self, root: &root, is_strict: tool.strict, prefix };
        for (number, definition) in root["$defs"].as_object().into_iter().flatten() {
            let expression = translator.value(definition)?;
            translator.writer.rules.push(format!("{}_{number}: {expression}", translator.prefix));
        }
        translator.value(&root)
    }
}

/// Translates the prepared schema of one tool. The limit on the nesting of JSON bounds its recursion.
struct Translator<'a, 'b> {
    writer: &'a mut Writer<'b>,
    root: &'a Value,
    is_strict: bool,
    /// The start of the names of the rules for the schema's definitions.
    prefix: String,
}

impl Translator<'_, '_> {
    /// The name of a rule for the values that follow `schema`.
    fn value(&mut self, schema: &Value) -> Result<String, String> {
        let keywords = schema.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        let keywords: Vec<&str> = keywords.filter(|keyword| *keyword != "$defs").collect();
        if keywords.is_empty() && *schema != false {
            return Ok(ANY_VALUE.into());
        }
        let has_only = |allowed: &[&str]| keywords.iter().all(|keyword| allowed.contains(keyword));
        if let Some(number) = definition_number(&schema["$ref"]) {
            let adds_type = schema.get("type").is_some_and(|it| *it != self.root["$defs"][number.to_string()]["type"]);
            if has_only(&["$ref", "type"]) && !adds_type {
                return Ok(format!("{}_{number}", self.prefix));
            }
        }

        let alternatives = match keywords[..] {
            [] => Vec::new(),
            ["anyOf"] => self.values(&schema["anyOf"])?,
            ["oneOf"] if !self.is_strict => self.values(&schema["oneOf"])?,
            ["allOf"] if schema["allOf"].get(1).is_none() => self.values(&schema["allOf"])?,
            _ if keywords.iter().any(|keyword| APPLICATORS.contains(keyword)) => Vec::new(),
            _ if keywords.contains(&"enum") || keywords.contains(&"const") => {
                let is_plain = has_only(&["type", "enum"]) || has_only(&["type", "const"]);
                if is_plain { self.constants(schema) } else { Vec::new() }
            }
            _ => types_of(schema).into_iter().map(|name| self.of_type(name, schema)).collect::<Result<_, _>>()?,
        };
        if alternatives.is_empty() { self.as_json(schema) } else { Ok(self.writer.add_rule(alternatives.join(" | "))) }
    }

    fn values(&mut self, schemas: &Value) -> Result<Vec<String>, String> {
        schemas.as_array().into_iter().flatten().filter(|schema| **schema != false).map(|it| self.value(it)).collect()
    }

    fn as_json(&mut self, schema: &Value) -> Result<String, String> {
        self.writer.json(schema, self.root, self.is_strict)
    }

    /// One terminal for the values of an `enum` or a `const` that have the schema's type, or none if no value has.
    fn constants(&mut self, schema: &Value) -> Vec<String> {
        let types = types_of(schema);
        let has_type = |value: &&Value| {
            let is_integer = value.as_f64().is_some_and(|number| number.fract() == 0.0);
            types.contains(&type_name(value)) || (is_integer && types.contains(&"integer"))
        };
        let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        let literals: Vec<String> = values.filter(has_type).map(|value| literal(&written(value))).collect();
        Vec::from_iter((!literals.is_empty()).then(|| self.writer.add_terminal(literals.join(" | "))))
    }

    /// The values of the type `name` that follow `schema`.
    fn of_type(&mut self, name: &str, schema: &Value) -> Result<String, String> {
        let lacks = |keywords: &[&str]| keywords.iter().all(|keyword| schema.get(keyword).is_none());
        let is_unbounded = lacks(&["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]);
        let items = schema.get("items").unwrap_or(&Value::Bool(true));
        let is_plain_array = lacks(&["prefixItems"]) && !items.is_array() && *items != false;
        match (name, count_range(schema, "minLength", "maxLength"), count_range(schema, "minItems", "maxItems")) {
            ("null", ..) => Ok(r#""null""#.into()),
            ("boolean", ..) => Ok(r#""true" | "false""#.into()),
            ("integer", ..) if is_unbounded => Ok(INTEGER.into()),
            ("number", ..) if is_unbounded => Ok(NUMBER.into()),
            ("string", Some((0, None)), _) if lacks(&["pattern", "format"]) => Ok(ANY_STRING.into()),
            ("string", Some((least, most)), _) if lacks(&["pattern", "format"]) => {
                let (quote, most) = (literal(RAW_QUOTE), most.map_or(String::new(), |most| most.to_string()));
                let text = format!("/(?s:.{{{least},{most}}})/ & {}", text_without(RAW_QUOTE));
                Ok(self.writer.add_terminal(format!("{quote} ({text}) {quote}")))
            }
            ("array", _, Some((least, most))) if is_plain_array => Ok(list_of(&self.value(items)?, least, most)),
            ("object", ..) if lacks(&["patternProperties", "minProperties", "maxProperties"]) => self.object(schema),
            _ => {
                let mut narrowed = schema.clone();
                narrowed["type"] = name.into();
                self.as_json(&narrowed)
            }
        }
    }

    /// An object with the declared members. Only one that declares none may have others.
    fn object(&mut self, schema: &Value) -> Result<String, String> {
        let others = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let declared = |key: &str| schema["properties"].get(key);
        let required: HashSet<&str> =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let properties = schema["properties"].as_object().into_iter().flatten();
        let mut keys: Vec<&str> = properties.map(|(key, _)| key.as_str()).collect();
        keys.extend(required.iter().filter(|key| declared(key).is_none()));
        if keys.is_empty() && *others != false {
            return Ok(map_of(&self.value(others)?));
        }
        keys.retain(|key| required.contains(key) || declared(key).is_some_and(|schema| *schema != false));
        keys.sort_by_cached_key(|key| (key.to_lowercase(), *key));

        // This rule matches one or more of the members so far, with all of them that are required.
        let mut members: Option<String> = None;
        let mut may_be_empty = true;
        for key in keys {
            let member = format!("{} {}", literal(&written_key(key)), self.value(declared(key).unwrap_or(others))?);
            let is_required = required.contains(key);
            let mut alternatives = Vec::from_iter(may_be_empty.then(|| member.clone()));
            if let Some(earlier) = members {
                alternatives.push(format!(r#"{earlier} "," {member}"#));
                alternatives.extend((!is_required).then_some(earlier));
            }
            members = Some(self.writer.add_rule(alternatives.join(" | ")));
            may_be_empty &= !is_required;
        }
        let members = members.map_or(String::new(), |rule| if may_be_empty { rule + "?" } else { rule });
        Ok(format!(r#""{{" {members} "}}""#))
    }
}

/// The names of the types that `schema` allows. One that is no string is passed on as an unknown name.
fn types_of(schema: &Value) -> Vec<&str> {
    match schema.get("type") {
        None => TYPES.into(),
        Some(Value::Array(names)) => names.iter().map(|name| name.as_str().unwrap_or_default()).collect(),
        Some(name) => vec![name.as_str().unwrap_or_default()],
    }
}

/// The least and the most of a count, unless they are malformed, contradict each other or are too large to write out.
fn count_range(schema: &Value, least: &str, most: &str) -> Option<(u64, Option<u64>)> {
    let least = schema.get(least).map_or(Some(0), Value::as_u64)?;
    let Some(most) = schema.get(most) else { return Some((least, None)) };
    most.as_u64().filter(|most| (least.max(1)..=MAX_MINIMUM_COUNT).contains(most)).map(|most| (least, Some(most)))
}

fn list_of(item: &str, least: u64, most: Option<u64>) -> String {
    let more = least.saturating_sub(1);
    let repetition = most.map_or(format!("{{{more},}}"), |most| format!("{{{more},{}}}", most - 1));
    let items = if most == Some(1) { item.into() } else { format!(r#"{item} ("," {item}){repetition}"#) };
    format!(r#""[" ({items}){} "]""#, if least == 0 { "?" } else { "" })
}

fn map_of(value: &str) -> String {
    format!(r#""{{" ({ANY_KEY} {value} ("," {ANY_KEY} {value})*)? "}}""#)
}

/// A constant as the model writes it.
fn written(value: &Value) -> String {
    match value {
        Value::String(text) if !text.contains(RAW_QUOTE) => [RAW_QUOTE, text, RAW_QUOTE].concat(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(written)).join(",")),
        Value::Object(members) => {
            let members = members.iter().map(|(key, member)| written_key(key) + &written(member));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        _ => value.to_string(),
    }
}

/// A key with its colon. It is quoted if the parser would not read it back bare.
fn written_key(key: &str) -> String {
    let is_bare = (1..=MAX_BARE_KEY_BYTES).contains(&key.len())
        && key.trim() == key
        && !key.contains(|character| ends_bare_key(character) || matches!(character, ':' | '\''));
    if is_bare { format!("{key}:") } else { format!("{}:", written(&key.into())) }
}
