//! Reads a call whose arguments stand between tags.

use std::mem::take;

use serde_json::Value;

use super::format::Tags;
use super::schema::{is_free_text, typed};
use super::{CallFormat, Piece, Progress, Scanner, Tool};

const LONGEST_NAME_BYTES: usize = 256;

#[derive(Clone, Debug)]
enum Place {
    Name,
    BeforeKey,
    Key,
    BeforeValue,
    /// Free text goes out as it comes; any other value is held until its type is known.
    Value {
        schema: Value,
        is_free_text: bool,
    },
}

#[derive(Clone, Debug)]
pub struct TaggedCall {
    tags: &'static Tags,
    /// The opening tag as it was written.
    opening: String,
    place: Place,
    name: String,
    key: String,
    held: String,
    has_arguments: bool,
}

impl TaggedCall {
    pub fn new(opening: String, tags: &'static Tags) -> Self {
        let [name, key, held] = Default::default();
        Self { tags, opening, place: Place::Name, name, key, held, has_arguments: false }
    }

    pub fn read(
        &mut self,
        scanner: &mut Scanner,
        format: &CallFormat,
        tools: &[Tool],
        out: &mut Vec<Piece>,
    ) -> Progress {
        let Tags { key: [key_open, key_close], value: [value_open, value_close], .. } = *self.tags;
        loop {
            match &self.place {
                Place::Name | Place::BeforeKey => {
                    let (text, marker) = scanner.until(&[key_open, format.close]);
                    if matches!(self.place, Place::Name) {
                        self.held += &text;
                        if marker.is_none() && !scanner.is_last {
                            return Progress::NeedsText;
                        }
                        let Some(name) = marker.and_then(|_| self.name_in(&self.held)) else {
                            out.push(Piece::Text([&self.opening, &self.held, marker.unwrap_or("")].concat()));
                            return Progress::Abandoned;
                        };
                        (self.name, self.held) = (name.into(), String::new());
                        out.extend([Piece::Call(self.name.clone()), Piece::Arguments("{".into())]);
                    }
                    match marker {
                        None => return Progress::NeedsText,
                        Some(marker) if marker == key_open => self.place = Place::Key,
                        Some(_) => {
                            out.extend([Piece::Arguments("}".into()), Piece::CallEnd]);
                            return Progress::Closed;
                        }
                    }
                }
                Place::Key => {
                    let (text, marker) = scanner.until(&[key_close]);
                    self.key += &text;
                    if marker.is_none() {
                        return Progress::NeedsText;
                    }
                    self.place = Place::BeforeValue;
                }
                Place::BeforeValue => {
                    let has_opened = match scanner.rest() {
                        _ if value_open != "\n" => scanner.until(&[value_open]).1.is_some(),
                        // A line break that the model leaves out is not missed.
                        rest if rest.starts_with('\n') => !scanner.take(1).is_empty(),
                        rest => !rest.is_empty(),
                    };
                    if !has_opened {
                        return Progress::NeedsText;
                    }
                    out.push(Piece::Arguments(self.open_value(tools)));
                }
                Place::Value { schema, is_free_text } => {
                    let (text, marker) = scanner.until(&[value_close.trim_end(), value_close.trim()]);
                    if *is_free_text {
                        let quoted = Value::from(text).to_string();
                        out.push(Piece::Arguments(quoted[1..quoted.len() - usize::from(marker.is_none())].into()));
                    } else {
                        self.held += &text;
                        out.extend(marker.map(|_| Piece::Arguments(typed(&take(&mut self.held), schema).to_string())));
                    }
                    if marker.is_none() {
                        return Progress::NeedsText;
                    }
                    self.place = Place::BeforeKey;
                }
            }
        }
    }

    fn name_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest = text.trim().strip_prefix(self.tags.name[0].trim())?;
        let name = rest.split('>').next()?.trim();
        Some(name).filter(|name| (1..=LONGEST_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_whitespace))
    }

    /// The JSON up to the value.
    fn open_value(&mut self, tools: &[Tool]) -> String {
        let key = take(&mut self.key);
        let tool = tools.iter().find(|tool| tool.name == self.name);
        let schema = tool.map(|tool| tool.argument(key.trim())).unwrap_or_default();
        let is_free_text = is_free_text(&schema);
        self.place = Place::Value { schema, is_free_text };
        let comma = if std::mem::replace(&mut self.has_arguments, true) { ", " } else { "" };
        format!("{comma}{}: {}", Value::from(key.trim()), if is_free_text { "\"" } else { "" })
    }
}
