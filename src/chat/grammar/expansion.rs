//! Counts what a schema expands to when llguidance compiles it.
//!
//! Where several schemas apply to one value (`allOf`, or `$ref` and `anyOf` beside other keywords), llguidance merges
//! them. It copies the target of each reference that takes part, and makes one merged schema for each combination of
//! alternatives. A schema of 2 kB can so expand to gigabytes. This module walks the merged schema without building it,
//! and stops as soon as the request's budget is spent.
//!
//! The walk also adds up the branches at each place in the JSON, over all the alternatives that lead there.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::limits::{BYTES_PER_PART, Budget, MAX_BRANCHES, MAX_DIVISOR, MAX_EXPANSION_DEPTH};
use super::schema::{definition_number, parts_of};

/// These keywords combine other schemas, and say nothing about a value themselves.
const APPLICATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// Compiling a pattern, a format or the bounds of a number takes about as long as this many plain parts.
const PARTS_PER_REGEX: usize = 30;

/// Charges `budget` for a copy that [`super::schema`] has made. An error continues a sentence about the schema.
pub fn check(schema: &Value, definitions: &[Value], budget: &mut Budget) -> Result<(), String> {
    let places = vec![Place::default(); definitions.len() + 1];
    let mut expansion = Expansion { definitions, budget, places };
    for definition in definitions {
        expansion.check_progress(definition, 0)?;
    }
    // The first places are the starts of the definitions, in the order of their numbers.
    for (place, schema) in definitions.iter().chain([schema]).enumerate() {
        expansion.visit(vec![schema], Merged { place, ..Merged::default() }, 0)?;
    }
    for place in 0..expansion.places.len() {
        let branches = expansion.branches_at(place)?;
        if branches > MAX_BRANCHES {
            return Err(format!(
                "has a value with {branches} alternatives and optional properties; the limit is {MAX_BRANCHES}"
            ));
        }
    }
    Ok(())
}

/// A place in the JSON, such as the property `b` of the items of the property `a`.
#[derive(Clone, Default)]
struct Place<'a> {
    /// How many objects and arrays may start here, and how many optional properties or items those have.
    branches: usize,
    /// The numbers of the definitions that may start here too.
    definitions: BTreeSet<usize>,
    /// The places of the properties by name. `None` stands for other properties and for items.
    children: HashMap<Option<&'a str>, usize>,
}

/// The schemas that all apply to one value.
#[derive(Clone, Default)]
struct Merged<'a> {
    /// The index of the value's place.
    place: usize,
    /// The schemas that have keywords of their own.
    plain: Vec<&'a Value>,
    /// The lists of alternatives from which one has still to be chosen.
    unions: Vec<&'a [Value]>,
    /// Whether the value is part of a constant, which is merged with any reference.
    is_in_constant: bool,
}

struct Expansion<'a> {
    definitions: &'a [Value],
    budget: &'a mut Budget,
    places: Vec<Place<'a>>,
}

impl<'a> Expansion<'a> {
    /// Refuses a definition that leads back to itself before a value has started. No text would match it.
    fn check_progress(&mut self, schema: &'a Value, depth: usize) -> Result<(), String> {
        self.enter(depth)?;
        let combined = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(|keyword| list(schema, keyword));
        for next in combined.chain(target_of(schema).map(|number| &self.definitions[number])) {
            self.check_progress(next, depth + 1)?;
        }
        Ok(())
    }

    /// Visits the value to which `schemas` apply, besides those that are `merged` already.
    fn visit(&mut self, mut schemas: Vec<&'a Value>, mut merged: Merged<'a>, depth: usize) -> Result<(), String> {
        self.enter(depth)?;
        self.budget.spend_parts(merged.plain.len() + merged.unions.len())?;
        let mut targets = Vec::new();
        while !schemas.is_empty() {
            while let Some(schema) = schemas.pop() {
                self.budget.spend_parts(1)?;
                let mut keywords = schema.as_object().into_iter().flat_map(|keywords| keywords.keys());
                if keywords.any(|keyword| !APPLICATORS.contains(&keyword.as_str())) {
                    merged.plain.push(schema);
                }
                let unions = ["anyOf", "oneOf"].map(|keyword| list(schema, keyword));
                merged.unions.extend(unions.into_iter().filter(|union| !union.is_empty()));
                schemas.extend(list(schema, "allOf"));
                targets.extend(target_of(schema));
            }
            // A reference that applies alone stays a reference, and its definition is counted once.
            if targets.len() == 1 && merged.plain.is_empty() && merged.unions.is_empty() && !merged.is_in_constant {
                self.places[merged.place].definitions.extend(targets);
                return Ok(());
            }
            schemas.extend(targets.drain(..).map(|number| &self.definitions[number]));
        }

        let Some(union) = merged.unions.pop() else { return self.visit_children(&merged, depth) };
        for alternative in union {
            self.visit(vec![alternative], merged.clone(), depth + 1)?;
        }
        Ok(())
    }

    /// Charges for merged schemas that have no alternatives left, and visits their subschemas.
    fn visit_children(&mut self, merged: &Merged<'a>, depth: usize) -> Result<(), String> {
        let mut names = BTreeSet::new();
        let mut required = BTreeSet::new();
        let mut items = 0;
        let mut has_compound_constant = false;
        for schema in &merged.plain {
            names.extend(members(schema, "properties").map(|(name, _)| name.as_str()));
            required.extend(list(schema, "required").iter().filter_map(Value::as_str));
            items = items.max(prefix_items(schema).len());
            let constants = || list(schema, "enum").iter().chain(schema.get("const"));
            has_compound_constant |= constants().any(|value| value.is_object() || value.is_array());
            let listed = list(schema, "required").len() + members(schema, "properties").count();
            self.budget.spend_parts(constants().map(parts_of).sum::<usize>() + listed)?;
        }
        names.extend(&required);
        let copies = self.charge(&merged.plain, &names)?;
        let is_array = merged.plain.iter().any(|schema| schema.get("items").is_some());
        if is_array || !names.is_empty() || items > 0 {
            self.places[merged.place].branches += 1 + names.len() - required.len() + items;
        }

        let child = Merged { is_in_constant: has_compound_constant || merged.is_in_constant, ..Merged::default() };
        for _ in 0..if has_compound_constant { copies } else { 1 } {
            // `None` stands for all other properties, and the last index for all later items.
            for name in names.iter().copied().map(Some).chain([None]) {
                let schemas = merged.plain.iter().flat_map(|schema| property_schemas(schema, name)).collect();
                self.visit_child(merged, name, schemas, child.clone(), depth)?;
            }
            for index in 0..=items {
                let schemas = merged.plain.iter().flat_map(|schema| item_schemas(schema, index)).collect();
                self.visit_child(merged, None, schemas, child.clone(), depth)?;
            }
        }
        Ok(())
    }

    /// Charges for compiling the merger of `schemas`, whose properties have `names`. Each value of an `enum` is an
    /// alternative with its own copy of everything else, and the result is the number of those copies.
    fn charge(&mut self, schemas: &[&Value], names: &BTreeSet<&str>) -> Result<usize, String> {
        let product = |factor: fn(&Value) -> usize| schemas.iter().map(|it| factor(it)).fold(1, usize::saturating_mul);
        let copies = product(|schema| list(schema, "enum").len().max(1));
        let divisor = product(divisor_of);
        if divisor > MAX_DIVISOR {
            return Err(format!("has a `multipleOf` whose digits exceed {MAX_DIVISOR}"));
        }
        self.budget.spend_properties(names.len())?;
        let mut parts = divisor + names.iter().map(|name| 1 + name.len() / BYTES_PER_PART).sum::<usize>();
        parts = schemas.iter().map(|schema| parts_of_regexes(schema)).fold(parts, usize::saturating_add);
        // llguidance writes an object with these keywords once for each of its optional properties.
        if schemas.iter().any(|schema| schema["minProperties"] == 1 || schema.get("maxProperties").is_some()) {
            parts = parts.saturating_add(8 * names.len() * names.len());
        }
        self.budget.spend_parts(copies.saturating_mul(parts))?;
        Ok(copies)
    }

    fn visit_child(
        &mut self,
        parent: &Merged<'a>,
        name: Option<&'a str>,
        schemas: Vec<&'a Value>,
        child: Merged<'a>,
        depth: usize,
    ) -> Result<(), String> {
        self.budget.spend_parts(parent.plain.len() / 8)?;
        if schemas.is_empty() {
            return Ok(());
        }
        let unused = self.places.len();
        let place = *self.places[parent.place].children.entry(name).or_insert(unused);
        if place == unused {
            self.places.push(Place::default());
        }
        self.visit(schemas, Merged { place, ..child }, depth + 1)
    }

    /// The branches at a place, with those of the definitions that may start there.
    fn branches_at(&mut self, place: usize) -> Result<usize, String> {
        let mut reached = BTreeSet::from([place]);
        let mut unvisited = vec![place];
        while let Some(place) = unvisited.pop() {
            let definitions = &self.places[place].definitions;
            self.budget.spend_parts(definitions.len())?;
            unvisited.extend(definitions.iter().filter(|number| reached.insert(**number)));
        }
        Ok(reached.iter().map(|place| self.places[*place].branches).sum())
    }

    fn enter(&mut self, depth: usize) -> Result<(), String> {
        if depth > MAX_EXPANSION_DEPTH {
            return Err(format!("has `$ref`s that expand without end, or to more than {MAX_EXPANSION_DEPTH} levels"));
        }
        self.budget.spend_parts(1)
    }
}

/// The number of the definition that `schema` refers to.
fn target_of(schema: &Value) -> Option<usize> {
    definition_number(schema.get("$ref")?)
}

/// The digits of a schema's `multipleOf` as a whole number, or 1 if it has none.
fn divisor_of(schema: &Value) -> usize {
    let digits = schema["multipleOf"].as_f64().unwrap_or(1.0).abs().to_string().replace('.', "");
    digits.parse().unwrap_or(usize::MAX).max(1)
}

/// The subschemas of `schema` that may apply to the property `name`.
fn property_schemas<'a>(schema: &'a Value, name: Option<&str>) -> Vec<&'a Value> {
    let declared = name.and_then(|name| schema["properties"].get(name));
    let by_pattern = members(schema, "patternProperties").map(|(_, schema)| schema);
    declared.or(schema.get("additionalProperties")).into_iter().chain(by_pattern).collect()
}

/// The subschemas of `schema` that may apply to the item at `index`.
fn item_schemas(schema: &Value, index: usize) -> Vec<&Value> {
    match prefix_items(schema).get(index) {
        Some(item) => vec![item],
        None => ["items", "additionalItems"].iter().filter_map(|keyword| schema.get(keyword)).collect(),
    }
}

/// The schemas of an array's first items. Older drafts list them under `items`.
fn prefix_items(schema: &Value) -> &[Value] {
    list(schema, if schema["items"].is_array() { "items" } else { "prefixItems" })
}

/// How many parts the regular expressions that `schema` needs count as.
fn parts_of_regexes(schema: &Value) -> usize {
    let keywords = ["pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
    let has_regex = keywords.iter().any(|keyword| schema.get(keyword).is_some());
    // The patterns of properties are compared in pairs.
    let patterns = members(schema, "patternProperties").count();
    let pattern_bytes = schema["pattern"].as_str().map_or(0, str::len);
    (usize::from(has_regex) + patterns.min(1000).pow(2)) * PARTS_PER_REGEX + pattern_bytes / 4
}

fn list<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

fn members<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
    schema[keyword].as_object().into_iter().flatten()
}
