//! The `tojson` filter of transformers, which is Python's `json.dumps`: it keeps the order of keys, puts spaces after
//! separators and escapes no HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::marks::Rendered;
use super::python;
use super::values::MAX_DEPTH;

const MAX_INDENT: usize = 64;

pub fn tojson(state: &State, value: &Value, ensure_ascii: Option<Value>, keywords: Kwargs) -> Result<String, Error> {
    let keyword = |name| keywords.get::<Option<Value>>(name);
    let indent = keyword("indent")?.map(|indent| match (indent.as_str(), indent.as_usize()) {
        (Some(text), _) if text.len() <= MAX_INDENT => Ok(text.into()),
        (None, Some(width @ ..=MAX_INDENT)) => Ok(" ".repeat(width)),
        _ => Err(refuse(format!("indent must be from 0 to {MAX_INDENT}"))),
    });
    let indent = indent.transpose()?;
    let (item_separator, key_separator) = match keywords.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        Some(_) => return Err(refuse("separators must be a pair")),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = ensure_ascii.or(keyword("ensure_ascii")?).is_some_and(|flag| flag.is_true());
    let sort_keys = keyword("sort_keys")?.is_some_and(|flag| flag.is_true());
    keywords.assert_all_used()?;
    Style { ensure_ascii, sort_keys, indent, item_separator, key_separator }.value(state, value, 0)
}

struct Style {
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl Style {
    fn value(&self, state: &State, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > MAX_DEPTH {
            return Err(refuse(format!("the value is nested more than {MAX_DEPTH} deep")));
        }
        let json = match value.kind() {
            ValueKind::None => "null".into(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => python::str(value).replace("inf", "Infinity").replace("nan", "NaN"),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.value(state, &item, depth + 1));
                format!("[{}]", self.join(items.collect::<Result<_, _>>()?, depth))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| self.entry(state, key, &value.get_item(key)?, depth + 1));
                format!("{{{}}}", self.join(entries.collect::<Result<_, _>>()?, depth))
            }
            kind => return Err(refuse(format!("a value that is {kind} has no JSON form"))),
        };
        // The text is paid for piece by piece, since a small value that shares its parts can have a huge text.
        state.consume_fuel(1 + (json.len() + self.item_separator.len() + self.key_separator.len()) as u64 / 64)?;
        Ok(json)
    }

    fn entry(&self, state: &State, key: &Value, value: &Value, depth: usize) -> Result<String, Error> {
        let key = key.as_str().map_or_else(|| self.value(state, key, depth), |text| Ok(text.into()))?;
        Ok(self.string(&key) + &self.key_separator + &self.value(state, value, depth)?)
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else {
            return items.join(&self.item_separator);
        };
        let (inner, outer) = (indent.repeat(depth + 1), indent.repeat(depth));
        format!("\n{inner}{}\n{outer}", items.join(&format!("{}\n{inner}", self.item_separator)))
    }

    fn string(&self, text: &str) -> String {
        if !self.ensure_ascii {
            return serde_json::Value::from(text).to_string();
        }
        // Marks are not ASCII, and once escaped they could not be removed from the prompt any more.
        let json = serde_json::Value::from(Rendered::from_marked(text).text).to_string();
        let escape = |unit| match u8::try_from(unit) {
            Ok(byte @ ..=b'~') => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        json.encode_utf16().map(escape).collect()
    }
}

fn refuse(problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson: {problem}"))
}
