//! Writes the grammar of a reply in llguidance's dialect of Lark.

use serde_json::{Value, json};

use crate::chat::Shape;
use crate::chat::calls::{Body, CallFormat, Tool, is_free_text};
use crate::chat::reply::{THINK_CLOSE, THINK_OPEN, Thinking};

const ANY_TEXT: &str = "/(?s:.*)/";
/// Bounded, or a model could go on with it for ever.
const GAP: &str = r"/\n{1,2}/?";

impl Shape<'_> {
    pub fn lark(&self) -> String {
        let mut rules = Rules::default();
        let answer = self.answer(&mut rules);
        let thought = rules.text_until(THINK_CLOSE);
        let start = match self.thinking {
            Thinking::Open => format!("{thought} {GAP} ({answer})"),
            // Free text takes in any reasoning.
            _ if self.schema.is_none() && !self.must_call => answer,
            Thinking::Possible => format!("({GAP} {} {thought})? {GAP} ({answer})", literal(THINK_OPEN)),
            Thinking::Closed => answer,
        };
        format!("start: {start}\n{}\n", rules.0.join("\n"))
    }

    fn answer(&self, rules: &mut Rules) -> String {
        let json = self.schema.map(|schema| rules.json(schema, true));
        if self.tools.is_empty() {
            return json.unwrap_or(ANY_TEXT.into());
        }
        let CallFormat { open, close, body } = self.format;
        let calls: Vec<String> = self.tools.iter().map(|tool| call(tool, body, rules)).collect();
        let call = rules.add(calls.join(" | "));
        let more = |item: String| if self.parallel_calls { format!("({item})*") } else { String::new() };
        let inside = match body {
            Body::List => format!(r#""[" {call} {} "]""#, more(format!(r#"", " {call}"#))),
            Body::Object { .. } if !open.is_empty() => format!(r#""\n" {call} "\n""#),
            _ => call,
        };
        let after_opening = rules.add(format!("{inside} {}", literal(close)));
        let block = format!("{} {after_opening}", literal(open));
        let blocks = if open.is_empty() { block } else { format!("{block} {}", more(format!("{GAP} {block}"))) };
        match json {
            _ if self.must_call => blocks,
            Some(json) => format!("{json} | {blocks}"),
            None if open.is_empty() => format!(r"/\s*[^\s{{](?s:.*)/ | {blocks}"),
            None => format!("({} {after_opening})* {ANY_TEXT}", rules.text_until(open)),
        }
    }
}

fn call(tool: &Tool, body: Body, rules: &mut Rules) -> String {
    let key = match body {
        Body::Object { key } => key,
        Body::List => "arguments",
        Body::Tagged(tags) => {
            let mut parts = vec![literal(&[tags.name[0], &tool.name, tags.name[1]].concat()), line_break(tags.end)];
            for key in tool.parameters["properties"].as_object().into_iter().flat_map(|it| it.keys()) {
                let opening = literal(&[tags.key[0], key, tags.key[1]].concat());
                let value = tagged_value(&tool.argument(key), tags.value[1], tool.strict, rules);
                let required =
                    tool.parameters["required"].as_array().is_some_and(|it| it.contains(&key.as_str().into()));
                let (gap, optional) = (line_break(tags.end), if required { "" } else { "?" });
                parts.push(format!("({opening} {gap} {} {value} {gap}){optional}", literal(tags.value[0])));
            }
            return format!("{} {}", parts.join(" "), literal(tags.end));
        }
    };
    let opening = literal(&format!(r#"{{"name": {}, "{key}": "#, Value::from(&*tool.name)));
    format!(r#"{opening} {} "}}""#, rules.json(&tool.parameters, tool.strict))
}

/// Tags that have no line breaks of their own are written with them by some models, and without by others.
fn line_break(end_tag: &str) -> String {
    if end_tag.is_empty() { r#""\n"?"#.into() } else { String::new() }
}

/// With its closing tag. A string with limits is written as JSON, which the parser reads too.
fn tagged_value(schema: &Value, close: &str, strict: bool, rules: &mut Rules) -> String {
    let is_word = |value: &Value| value.as_str().is_some_and(|word| word.parse::<Value>().is_err());
    let value = match schema["enum"].as_array().filter(|it| !it.is_empty() && it.iter().all(is_word)) {
        Some(words) => words.iter().filter_map(Value::as_str).map(literal).collect::<Vec<_>>().join(" | "),
        None if is_free_text(schema) => {
            let rest = close.strip_prefix(close.trim_end()).unwrap_or_default();
            return format!("{} {}", rules.text_until(close.trim_end()), literal(rest));
        }
        None => rules.json(schema, strict),
    };
    format!("({value}) {}", literal(close))
}

fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

/// Each method adds a rule and gives its name.
#[derive(Default)]
struct Rules(Vec<String>);

impl Rules {
    fn add(&mut self, expansion: String) -> String {
        self.add_with("", expansion)
    }

    /// Any text, up to and with the first `marker`.
    fn text_until(&mut self, marker: &str) -> String {
        self.add_with("[lazy]", format!("{ANY_TEXT} {}", literal(marker)))
    }

    /// Unless it is `strict`, keywords that llguidance lacks are passed over.
    fn json(&mut self, schema: &Value, strict: bool) -> String {
        let mut schema = if schema.is_object() { schema.clone() } else { json!({ "allOf": [schema] }) };
        schema["x-guidance"] =
            json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false, "lenient": !strict});
        self.add(format!("%json {schema}"))
    }

    fn add_with(&mut self, attributes: &str, expansion: String) -> String {
        let name = format!("rule_{}", self.0.len());
        self.0.push(format!("{name}{attributes}: {expansion}"));
        name
    }
}
