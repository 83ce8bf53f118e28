//! Copies a client's schema into the form that llguidance is given, and checks it against the limits on the way.
//!
//! The copy has only the keywords that limit a value. It is self-contained: every `$ref` points into its own `$defs`,
//! which hold just the definitions that it reaches. So one argument of a tool can be compiled by itself.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use super::limits::{BYTES_PER_PART, Budget, MAX_ENUM_VALUES, MAX_MINIMUM_COUNT, MAX_REFERENCE_LEVELS};
use super::{expansion, pattern};
use crate::chat::calls::resolve_reference;
use crate::printable::printable;

/// These keywords limit a value in ways that a grammar cannot enforce.
const UNSUPPORTED_KEYWORDS: [&str; 12] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "not",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
    "uniqueItems",
];

/// No reply is longer than this many characters, and llguidance counts them in 32 bits.
const LONGEST_STRING: u64 = 1 << 30;

/// Counting the characters of a string takes memory for each of them, so a larger `maxLength` counts only if strict.
const LONGEST_LOOSE_STRING: u64 = 10_000;

/// Prepares the schemas of one request, which share one budget. An error continues a sentence about the schema.
#[derive(Debug, Default)]
pub struct SchemaPreparer {
    pub budget: Budget,
    /// The verdict on each pattern so far. Generated schemas repeat their patterns.
    patterns: HashMap<String, Result<(), String>>,
}

impl SchemaPreparer {
    /// Prepares `schema`, whose references point into `root`. Unless it `is_strict`, what a grammar cannot enforce is
    /// left out instead of refused.
    pub fn prepare(&mut self, schema: &Value, root: &Value, is_strict: bool) -> Result<Value, String> {
        let mut copier =
            Copier { preparer: self, root, is_strict, targets: Vec::new(), numbers: HashMap::new(), deepest: 0 };
        let mut copy = match copier.copy(schema, 1)? {
            object @ Value::Object(_) => object,
            other => json!({ "allOf": [other] }),
        };

        let mut definitions = Vec::new();
        let mut reference_levels = 0;
        while let Some(&target) = copier.targets.get(definitions.len()) {
            reference_levels += std::mem::take(&mut copier.deepest);
            if reference_levels > MAX_REFERENCE_LEVELS {
                return Err(format!("has too long a chain of `$ref`s; the limit is {MAX_REFERENCE_LEVELS} levels"));
            }
            definitions.push(copier.copy(target, 1)?);
        }
        expansion::check(&copy, &definitions, &mut self.budget)?;
        copy["$defs"] = definitions.into_iter().enumerate().map(|(number, it)| (number.to_string(), it)).collect();
        Ok(copy)
    }

    fn check_pattern(&mut self, pattern: &str) -> Result<(), String> {
        self.budget.spend_parts(pattern.len() / BYTES_PER_PART)?;
        self.patterns.entry(pattern.into()).or_insert_with(|| pattern::check(pattern, &mut self.budget)).clone()
    }
}

/// The number of the definition that a `$ref` of a copy points to.
pub fn definition_number(reference: &Value) -> Option<usize> {
    reference.as_str()?.strip_prefix("#/$defs/")?.parse().ok()
}

/// How many parts a constant counts as.
pub fn parts_of(value: &Value) -> usize {
    match value {
        Value::String(text) => 1 + text.len() / BYTES_PER_PART,
        Value::Array(items) => 1 + items.iter().map(parts_of).sum::<usize>(),
        Value::Object(members) => {
            1 + members.iter().map(|(key, member)| key.len() / BYTES_PER_PART + parts_of(member)).sum::<usize>()
        }
        _ => 1,
    }
}

struct Copier<'a> {
    preparer: &'a mut SchemaPreparer,
    root: &'a Value,
    is_strict: bool,
    /// The schemas that references point to, in the order of their numbers.
    targets: Vec<&'a Value>,
    /// The number of each target, by its address.
    numbers: HashMap<*const Value, usize>,
    /// The depth of the deepest `$ref` in the definition that is being copied.
    deepest: usize,
}

impl Copier<'_> {
    /// Copies a schema that stands at `depth` in its definition. The limit on the nesting of JSON bounds the recursion.
    fn copy(&mut self, schema: &Value, depth: usize) -> Result<Value, String> {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Bool(_) => return self.copy_constant(schema),
            _ => return Err(format!("has {} where a schema belongs", printable(schema))),
        };
        self.preparer.budget.spend_parts(1 + keywords.len() / 8)?;
        let mut copy = Map::new();
        for (keyword, value) in keywords {
            if let Some(value) = self.copy_keyword(keyword, value, depth)? {
                copy.insert(keyword.clone(), value);
            }
        }
        Ok(copy.into())
    }

    /// Copies the value of one keyword, or gives `None` if the copy goes without it.
    fn copy_keyword(&mut self, keyword: &str, value: &Value, depth: usize) -> Result<Option<Value>, String> {
        let copy = match (keyword, value) {
            ("$ref", _) => self.copy_reference(value, depth)?,
            ("properties" | "patternProperties", Value::Object(members)) => {
                let mut copies = Map::new();
                for (key, member) in members {
                    self.preparer.budget.spend_parts(key.len() / BYTES_PER_PART)?;
                    if keyword == "patternProperties" {
                        self.preparer.check_pattern(key)?;
                    }
                    copies.insert(key.clone(), self.copy(member, depth + 1)?);
                }
                copies.into()
            }
            ("allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(schemas)) => {
                schemas.iter().map(|schema| self.copy(schema, depth + 1)).collect::<Result<_, _>>()?
            }
            ("items" | "additionalItems" | "additionalProperties", _) => self.copy(value, depth + 1)?,
            ("properties" | "patternProperties" | "allOf" | "anyOf" | "oneOf" | "prefixItems", _) => {
                return Err(format!("has a malformed `{keyword}`"));
            }
            ("pattern", Value::String(pattern)) => match self.preparer.check_pattern(pattern) {
                Ok(()) => value.clone(),
                Err(problem) if self.is_strict => return Err(problem),
                Err(_) => return Ok(None),
            },
            ("enum", Value::Array(values)) if values.len() > MAX_ENUM_VALUES => {
                return Err(format!("has an `enum` of {} values; the limit is {MAX_ENUM_VALUES}", values.len()));
            }
            ("minLength" | "minItems" | "minProperties", _) if value.as_u64() > Some(MAX_MINIMUM_COUNT) => {
                return Err(format!("has a `{keyword}` of {value}; the limit is {MAX_MINIMUM_COUNT}"));
            }
            ("maxLength", _) if value.as_u64() > Some(LONGEST_STRING) => return Ok(None),
            ("maxLength", _) if !self.is_strict && value.as_u64() > Some(LONGEST_LOOSE_STRING) => return Ok(None),
            // llguidance would compile the whole schema again for each repetition of a type.
            ("type", Value::Array(types)) => {
                self.preparer.budget.spend_parts(parts_of(value))?;
                let mut seen = HashSet::new();
                types.iter().filter(|name| seen.insert(name.as_str())).cloned().collect()
            }
            ("type" | "enum" | "const" | "required" | "format" | "pattern" | "multipleOf", _)
            | ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _)
            | ("minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties", _) => {
                self.copy_constant(value)?
            }
            _ if self.is_strict && UNSUPPORTED_KEYWORDS.contains(&keyword) && !is_void(keyword, value) => {
                return Err(format!("uses `{keyword}`, which a grammar cannot enforce"));
            }
            _ => return Ok(None),
        };
        Ok(Some(copy))
    }

    fn copy_constant(&mut self, value: &Value) -> Result<Value, String> {
        self.preparer.budget.spend_parts(parts_of(value) - 1)?;
        Ok(value.clone())
    }

    fn copy_reference(&mut self, reference: &Value, depth: usize) -> Result<Value, String> {
        self.preparer.budget.spend_parts(parts_of(reference))?;
        let Some(target) = reference.as_str().and_then(|reference| resolve_reference(self.root, reference)) else {
            return Err(format!("has the `$ref` {}, which points to nothing within the schema", printable(reference)));
        };
        self.deepest = self.deepest.max(depth);
        let number = *self.numbers.entry(target).or_insert_with(|| {
            self.targets.push(target);
            self.targets.len() - 1
        });
        Ok(format!("#/$defs/{number}").into())
    }
}

/// Whether an unsupported keyword has a value with which it limits nothing. Generators write these.
fn is_void(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" => *value == false,
        "propertyNames" => *value == json!({"type": "string"}),
        _ => false,
    }
}
