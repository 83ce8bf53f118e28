//! Reads calls that are JSON objects, which carry their own types.

use std::mem::take;

use serde_json::Value;

use super::{CallFormat, Piece, Progress, Scanner, Tool};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone, Debug, Default)]
pub struct JsonCalls {
    /// What goes out as text if no call comes of it.
    skipped: String,
    object: Option<Object>,
    has_called: bool,
}

/// A JSON object as far as it has been read.
#[derive(Clone, Debug, Default)]
struct Object {
    /// Up to its arguments.
    text: String,
    depth: usize,
    in_string: bool,
    escaped: bool,
    /// Whether an object has begun inside it.
    has_nested: bool,
    /// Once the call has gone out: whether its arguments are still being read.
    in_arguments: Option<bool>,
}

impl JsonCalls {
    pub fn after(opening: String) -> Self {
        Self { skipped: opening, ..Self::default() }
    }

    pub fn read(
        &mut self,
        scanner: &mut Scanner,
        format: &CallFormat,
        tools: &[Tool],
        out: &mut Vec<Piece>,
    ) -> Progress {
        // Without tags, any JSON answer would pass for a call.
        let is_callable = |name: &str| !format.open.is_empty() || tools.iter().any(|tool| tool.name == name);
        loop {
            let Some(object) = &mut self.object else {
                let gap = scanner.rest().find(|it: char| !it.is_whitespace() && !"[],;".contains(it));
                self.skipped += scanner.take(gap.unwrap_or(scanner.rest().len()));
                let rest = scanner.rest();
                if rest.starts_with('{') {
                    self.object = Some(Object::default());
                    continue;
                } else if self.has_called && !format.close.is_empty() && rest.starts_with(format.close) {
                    scanner.take(format.close.len());
                    return Progress::Closed;
                } else if format.close.starts_with(rest) && !scanner.is_last {
                    return Progress::NeedsText;
                }
                out.extend((!self.has_called).then(|| Piece::Text(take(&mut self.skipped))));
                return Progress::Abandoned;
            };
            let is_whole = object.read(scanner, &is_callable, out);
            match (is_whole, object.in_arguments) {
                (false, None) if scanner.is_last => {}
                (false, _) => return Progress::NeedsText,
                (true, Some(_)) => {
                    out.push(Piece::CallEnd);
                    *self = Self { has_called: true, ..Self::default() };
                    continue;
                }
                (true, None) => {
                    if let Some((name, arguments)) = whole_call(&object.text).filter(|(name, _)| is_callable(name)) {
                        out.extend([Piece::Call(name), Piece::Arguments(arguments), Piece::CallEnd]);
                        *self = Self { has_called: true, ..Self::default() };
                        continue;
                    }
                }
            }
            out.push(Piece::Text(take(&mut self.skipped) + &object.text));
            return Progress::Abandoned;
        }
    }
}

impl Object {
    /// Says whether it has ended. If the name comes first, the arguments go out as they come.
    fn read(&mut self, scanner: &mut Scanner, is_callable: &impl Fn(&str) -> bool, out: &mut Vec<Piece>) -> bool {
        let (mut arguments, mut bytes) = (String::new(), 0);
        for character in scanner.rest().chars() {
            bytes += character.len_utf8();
            match character {
                _ if take(&mut self.escaped) => {}
                '\\' => self.escaped = self.in_string,
                '"' => self.in_string ^= true,
                '{' if !self.in_string => {
                    self.depth += 1;
                    if self.depth == 2
                        && !std::mem::replace(&mut self.has_nested, true)
                        && let Some(name) = name_before_arguments(&self.text).filter(|name| is_callable(name))
                    {
                        out.push(Piece::Call(name));
                        self.in_arguments = Some(true);
                    }
                }
                '}' if !self.in_string => self.depth -= 1,
                _ => {}
            }
            match self.in_arguments {
                None => self.text.push(character),
                Some(true) => {
                    arguments.push(character);
                    self.in_arguments = Some(self.depth > 1);
                }
                Some(false) => {}
            }
            if self.depth == 0 {
                break;
            }
        }
        scanner.take(bytes);
        out.push(Piece::Arguments(arguments));
        self.depth == 0
    }
}

/// For the start of an object that ends where the arguments' value would begin.
fn name_before_arguments(start: &str) -> Option<String> {
    let object: Value = serde_json::from_str(&format!("{start}{{}}}}")).ok()?;
    ARGUMENT_KEYS.iter().any(|key| object[key].is_object()).then_some(object["name"].as_str()?.into())
}

fn whole_call(text: &str) -> Option<(String, String)> {
    let object: Value = serde_json::from_str(text).ok()?;
    let arguments = match ARGUMENT_KEYS.iter().find_map(|key| object.get(key)) {
        Some(Value::String(json)) => json.clone(),
        None | Some(Value::Null) => "{}".into(),
        Some(value) => value.to_string(),
    };
    Some((object["name"].as_str()?.into(), arguments))
}
