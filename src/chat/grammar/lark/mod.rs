//! Writes the grammar of a reply in llguidance's dialect of Lark.
//!
//! The functions here give expressions of that dialect as strings. The reasoning is free text in every grammar.

mod bare_keys;
mod harmony;

use serde_json::{Value, json};

use super::schema::SchemaPreparer;
use crate::chat::calls::{
    ARGUMENTS_TAG, Body, CALL_ID_TAG, CallFormat, NAME_PREFIX, Tags, Tool, check_json_size, is_free_text,
};
use crate::chat::constraint::OutputConstraint;
use crate::chat::reply::{ReasoningTags, ReplyStart};
use crate::{Error, Result};

const ANY_TEXT: &str = "/(?s:.*)/";

/// The line breaks between two parts of a reply. They are bounded, or a model could go on with them for ever.
const GAP: &str = r"/\n{1,2}/?";

/// What the grammar asks of the arguments of a tool that is not strict.
#[derive(Clone, Copy, PartialEq)]
pub enum LooseTools {
    /// They follow the tool's schema, as far as it can be enforced within the limits.
    FollowSchemas,
    TakeAnyArguments,
}

pub fn write(constraint: &OutputConstraint, loose_tools: LooseTools) -> Result<String> {
    let mut writer = Writer { constraint, loose_tools, schemas: SchemaPreparer::default(), rules: Vec::new() };
    let start = writer.reply()?;
    Ok(format!("start: {start}\n{}\n", writer.rules.join("\n")))
}

/// The expressions for an answer.
struct Answer {
    /// This one matches any answer.
    any: String,
    /// This one matches those that do not start with `<think>`.
    without_reasoning: String,
}

struct Writer<'a> {
    constraint: &'a OutputConstraint<'a>,
    loose_tools: LooseTools,
    schemas: SchemaPreparer,
    rules: Vec<String>,
}

impl Writer<'_> {
    fn reply(&mut self) -> Result<String> {
        if self.constraint.reasoning == ReasoningTags::HARMONY {
            return self.harmony_reply();
        }
        let ReasoningTags { open, close, .. } = self.constraint.reasoning;
        let Answer { any, without_reasoning } = self.answer()?;
        Ok(match self.constraint.start {
            ReplyStart::InReasoning | ReplyStart::ContinuedReasoning => {
                format!("{} {GAP} ({any})", self.text_until(close))
            }
            ReplyStart::MayReason => {
                let tags = [open, close].map(literal);
                let reasoning = self.add_lazy_rule(format!(r"/\n{{0,2}}/ {} {ANY_TEXT} {}", tags[0], tags[1]));
                format!("{reasoning} {GAP} ({any}) | {without_reasoning}")
            }
            ReplyStart::NoReasoning | ReplyStart::ContinuedAnswer => any,
        })
    }

    /// The JSON of an answer that has to follow a schema.
    fn json_answer(&mut self) -> Result<Option<String>> {
        let Some(schema) = self.constraint.settings.schema.as_ref().filter(|_| !self.constraint.must_call()) else {
            return Ok(None);
        };
        let refusal = |problem| Error::invalid_param("schema", problem);
        check_json_size(std::slice::from_ref(schema)).map_err(|problem| refusal(format!("is {problem}")))?;
        self.json(schema, schema, true).map(Some).map_err(refusal)
    }

    fn answer(&mut self) -> Result<Answer> {
        let fixed = |any: String| Answer { without_reasoning: any.clone(), any };
        let json = self.json_answer()?;
        if self.constraint.tools.is_empty() {
            return Ok(fixed(json.unwrap_or(ANY_TEXT.into())));
        }

        let open = self.constraint.format.open;
        let after_opening = self.block_after_opening()?;
        let block = format!("{} {after_opening}", literal(open));
        let blocks = format!("{block} {}", self.repeated_if_parallel(format!("{GAP} {block}")));
        if self.constraint.must_call() {
            return Ok(fixed(blocks));
        }
        if let Some(json) = json {
            return Ok(fixed(format!("{json} | {blocks}")));
        }

        // The answer is free text, in which whatever starts a call must go on as one.
        let no_reasoning = format!(r"~(/\n{{0,2}}/ {} {ANY_TEXT})", literal(self.constraint.reasoning.open));
        if open.is_empty() {
            let text = r"/\s*[^\s{](?s:.*)/";
            let first_text = self.add_terminal(format!("{text} & {no_reasoning}"));
            return Ok(Answer {
                any: format!("{text} | {blocks}"),
                without_reasoning: format!("{first_text} | {blocks}"),
            });
        }
        let any = format!("({} {after_opening})* {ANY_TEXT}", self.text_until(open));
        let only_text = self.add_terminal(format!("{ANY_TEXT} & {no_reasoning}"));
        let first_text = self.add_lazy_rule(format!("{only_text} {}", literal(open)));
        Ok(Answer { without_reasoning: format!("{only_text} | {first_text} {after_opening} {any}"), any })
    }

    /// What follows the opening tag of a block of calls, with the closing tag.
    fn block_after_opening(&mut self) -> Result<String> {
        let CallFormat { open, close, body } = self.constraint.format;
        let call = self.any_call()?;
        let inside = match body {
            Body::List => {
                // Mistral 7B writes a space before its list.
                format!(r#"" "? "[" {call} {} "]""#, self.repeated_if_parallel(format!(r#"", " {call}"#)))
            }
            Body::Object { .. } if !open.is_empty() => format!(r#""\n" {call} "\n""#),
            _ => call,
        };
        Ok(self.add_rule(format!("{inside} {}", literal(close))))
    }

    fn any_call(&mut self) -> Result<String> {
        // Strict tools come first, so that the others get what is left of the budget.
        let mut tools: Vec<&Tool> = self.constraint.tools.iter().collect();
        tools.sort_by_key(|tool| !tool.strict);
        let any_arguments = self.any_arguments();
        let mut calls = Vec::new();
        for tool in tools {
            let rules_before = self.rules.len();
            let follows_schema = tool.strict || self.loose_tools == LooseTools::FollowSchemas;
            let arguments = match follows_schema.then(|| self.arguments(tool)) {
                Some(Ok(arguments)) => arguments,
                Some(Err(problem)) if tool.strict => {
                    return Err(Error::invalid_param(format!("tools[{}]", tool.index), problem));
                }
                _ => {
                    self.rules.truncate(rules_before);
                    any_arguments.clone()
                }
            };
            calls.push(self.call(&tool.name, &arguments));
        }
        Ok(self.add_rule(calls.join(" | ")))
    }

    fn call(&self, name: &str, arguments: &str) -> String {
        let arguments_key = match self.constraint.format.body {
            Body::Object { arguments_key } => arguments_key,
            Body::List => "arguments",
            Body::NameAndJson => {
                let [name, id_tag, arguments_tag] = [name, CALL_ID_TAG, ARGUMENTS_TAG].map(literal);
                return format!("{name} ({id_tag} /[a-zA-Z0-9]{{9}}/)? {arguments_tag} {arguments}");
            }
            Body::BareKeys => return format!("{} {arguments}", literal(&[NAME_PREFIX, name].concat())),
            Body::Harmony => return harmony::call_from_name(name, arguments),
            Body::Tagged(tags) => {
                let (newline, optional_newline) = line_breaks(tags);
                let opening = literal(&[newline, tags.name_open, name, tags.name_close, newline].concat());
                let closing = literal(&[tags.function_close, newline].concat());
                return format!("{opening} {optional_newline} {arguments} {closing}");
            }
        };
        let opening = literal(&format!(r#"{{"name": {}, "{arguments_key}": "#, Value::from(name)));
        format!(r#"{opening} {arguments} "}}""#)
    }

    /// The arguments of a call that follow the tool's schema.
    fn arguments(&mut self, tool: &Tool) -> Result<String, String> {
        let tags = match self.constraint.format.body {
            Body::Tagged(tags) => tags,
            Body::BareKeys => return self.bare_arguments(tool),
            _ => return self.json(&tool.parameters, &tool.parameters, tool.strict),
        };
        let Some(properties) = tool.properties() else {
            let is_open = tool.parameters["additionalProperties"] != false;
            return Ok(if is_open { self.any_arguments() } else { String::new() });
        };
        self.schemas.budget.spend_properties(properties.len())?;
        let required: std::collections::HashSet<&str> = tool.required().collect();
        let mut arguments = Vec::new();
        for (key, schema) in properties {
            let key_tags = literal(&[tags.key_open, key, tags.key_close].concat());
            let argument = tagged_argument(tags, &key_tags, &self.tagged_value(tags, schema, tool)?);
            arguments.push(if required.contains(&**key) { argument } else { format!("({argument})?") });
        }
        Ok(arguments.join(" "))
    }

    /// Arguments of the right form, with any names and values.
    fn any_arguments(&mut self) -> String {
        let tags = match self.constraint.format.body {
            Body::Tagged(tags) => tags,
            Body::BareKeys => return self.any_bare_arguments(),
            _ => return self.add_json_rule(json!({"type": "object"}), false),
        };
        let key = format!(r"{} /[^<>\n]{{1,64}}/ {}", literal(tags.key_open), literal(tags.key_close));
        let argument = tagged_argument(tags, &key, &self.free_text_value(tags));
        self.add_rule(format!("({argument})*"))
    }

    /// A value with its closing tag. A string with limits is written as JSON, which the parser then expects.
    fn tagged_value(&mut self, tags: &Tags, schema: &Value, tool: &Tool) -> Result<String, String> {
        if is_free_text(schema) {
            return Ok(self.free_text_value(tags));
        }
        let prepared = self.schemas.prepare(schema, &tool.parameters, tool.strict)?;
        let is_word = |value: &Value| value.as_str().is_some_and(|word| word.parse::<Value>().is_err());
        let value = match schema["enum"].as_array().filter(|values| !values.is_empty() && values.iter().all(is_word)) {
            Some(words) => {
                let words: Vec<String> = words.iter().map(Value::to_string).collect();
                self.add_terminal(words.join(" | "))
            }
            None => self.add_json_rule(prepared, tool.strict),
        };
        let (newline, _) = line_breaks(tags);
        Ok(format!("{value} {}", literal(&[newline, tags.value_close, newline].concat())))
    }

    fn free_text_value(&mut self, tags: &Tags) -> String {
        let (newline, _) = line_breaks(tags);
        format!("{} {}", self.text_until(&[newline, tags.value_close].concat()), literal(newline))
    }

    fn repeated_if_parallel(&self, expression: String) -> String {
        if self.constraint.allows_parallel_calls() { format!("({expression})*") } else { String::new() }
    }

    /// JSON that follows `schema`, whose references point into `root`.
    fn json(&mut self, schema: &Value, root: &Value, is_strict: bool) -> Result<String, String> {
        let prepared = self.schemas.prepare(schema, root, is_strict)?;
        Ok(self.add_json_rule(prepared, is_strict))
    }

    /// Any text, up to and with the first `marker`.
    fn text_until(&mut self, marker: &str) -> String {
        self.add_lazy_rule(format!("{ANY_TEXT} {}", literal(marker)))
    }

    fn add_json_rule(&mut self, mut prepared: Value, is_strict: bool) -> String {
        // gpt-oss writes JSON without spaces, and its template has them. The separators are regular expressions.
        let [comma, colon] = if self.constraint.format.body == Body::Harmony { [", ?", ": ?"] } else { [", ", ": "] };
        prepared["x-guidance"] = json!({
            "item_separator": comma, "key_separator": colon, "whitespace_flexible": false, "lenient": !is_strict,
        });
        self.add_rule(format!("%json {prepared}"))
    }

    fn add_rule(&mut self, expression: String) -> String {
        self.add("rule", "", expression)
    }

    /// Adds a rule that ends with the shortest text that it matches.
    fn add_lazy_rule(&mut self, expression: String) -> String {
        self.add("rule", "[lazy]", expression)
    }

    /// Adds a rule that the lexer matches as one regular expression.
    fn add_terminal(&mut self, expression: String) -> String {
        self.add("TERMINAL", "", expression)
    }

    /// Adds a rule, and gives its name.
    fn add(&mut self, prefix: &str, attributes: &str, expression: String) -> String {
        let name = format!("{prefix}_{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {expression}"));
        name
    }
}

/// One argument, from the expressions for its key with both tags and for its value with the closing tag.
fn tagged_argument(tags: &Tags, key: &str, value: &str) -> String {
    let (newline, optional_newline) = line_breaks(tags);
    format!("{key} {optional_newline} {} {value} {optional_newline}", literal(&[tags.value_open, newline].concat()))
}

/// The line break that belongs to the tags, and the expression for one that may stand between them. Tags that have no
/// line breaks of their own are written with them by some models, and without by others.
fn line_breaks(tags: &Tags) -> (&'static str, &'static str) {
    if tags.has_line_breaks { ("\n", "") } else { ("", r#""\n"?"#) }
}

/// The terminal for any text that does not contain `marker`.
fn text_without(marker: &str) -> String {
    format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", literal(marker))
}

fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
