//! Parses a call whose arguments stand between tags, and writes them as JSON.
//!
//! These formats have no escapes, so a value may hold any of their tags, and a model may forget any of them. What
//! follows a tag therefore decides whether it ends a value:
//!
//! - The value's closing tag ends it if another tag of the call follows, or the end of the turn.
//! - Without that tag the evidence must be stronger: a parameter that the call has not had yet, which the tool declares
//!   or whose tag fills a line, or the end of the call with nothing after it but another call.
//! - A value that quotes the format's opening tags probably shows an example of a call. It ends only at a declared
//!   parameter or at the end of the calls.

use std::collections::HashSet;
use std::mem::take;

use serde_json::Value;

use super::argument_type::ArgumentType;
use super::cursor::{Cursor, Decided};
use super::format::Tags;
use super::json_reader::push_escaped;
use super::{CallEnding, CallSyntax, Pieces};

/// Models that write `<parameter=KEY>` sometimes slip into this spelling, which other families use.
const KEY_AS_ATTRIBUTE: &str = "<parameter name=";

/// The value that is being read.
#[derive(Clone, Debug)]
struct OpenValue {
    argument_type: ArgumentType,
    /// The text that has not been given out. A value is held until its type is known.
    held: String,
    /// Whether it is known to be a string, whose opening quote has been given out.
    is_streaming: bool,
    is_empty: bool,
    /// Whether it holds the opening tag of a function or of a parameter.
    quotes_tags: bool,
}

#[derive(Clone, Debug)]
pub struct TaggedCall {
    tags: &'static Tags,
    name: String,
    keys: HashSet<String>,
    value: Option<OpenValue>,
}

impl TaggedCall {
    /// Announces a call whose name has been read.
    pub fn begin(tags: &'static Tags, name: &str, out: &mut Pieces) -> Self {
        out.begin_call(name);
        out.arguments("{");
        Self { tags, name: name.into(), keys: HashSet::new(), value: None }
    }

    pub fn read(&mut self, cursor: &mut Cursor, syntax: &CallSyntax, out: &mut Pieces) -> Decided<CallEnding> {
        loop {
            if let Some(mut value) = self.value.take() {
                let progress = self.read_value(&mut value, cursor, syntax);
                let has_ended = matches!(progress, Ok(true));
                out.arguments(&value.take_json(has_ended));
                if !has_ended {
                    self.value = Some(value);
                }
                if !progress? {
                    self.flush_value(out);
                    return Ok(CallEnding::Malformed);
                }
            }

            cursor.take_while(char::is_whitespace);
            let mut ahead = *cursor;
            if let Some(key) = read_key(self.tags, &mut ahead)? {
                *cursor = ahead;
                self.begin_value(key, syntax, out);
            } else if self.is_closed_at(*cursor, syntax)? {
                out.arguments("}");
                return Ok(CallEnding::Closed);
            } else {
                return Ok(CallEnding::Malformed);
            }
        }
    }

    /// Gives out what is held when the token limit cuts the reply.
    pub fn cut(&mut self, out: &mut Pieces) {
        self.flush_value(out);
        out.end_call(false);
    }

    /// Gives out an unfinished value as an unfinished string.
    fn flush_value(&mut self, out: &mut Pieces) {
        if let Some(value) = self.value.take().filter(|value| !value.is_streaming) {
            let mut json = String::from('"');
            push_escaped(&mut json, &value.held);
            out.arguments(&json);
        }
    }

    fn begin_value(&mut self, key: &str, syntax: &CallSyntax, out: &mut Pieces) {
        let comma = if self.keys.is_empty() { "" } else { ", " };
        out.arguments(&format!("{comma}{}: ", Value::from(key)));
        self.keys.insert(key.into());
        let declared = syntax.tool(&self.name).and_then(|tool| {
            Some(ArgumentType::new(tool.properties()?.get(key)?, &tool.parameters, syntax.is_constrained))
        });
        self.value = Some(OpenValue {
            argument_type: declared.unwrap_or_default(),
            held: String::new(),
            is_streaming: false,
            is_empty: true,
            quotes_tags: false,
        });
    }

    /// Reads on in a value. It gives true once the value has ended, and false if the turn ends inside it.
    fn read_value(&self, value: &mut OpenValue, cursor: &mut Cursor, syntax: &CallSyntax) -> Decided<bool> {
        loop {
            value.push(cursor.take_while(|character| character != '<' && character != '\n'));
            if cursor.is_at_end()? {
                return Ok(false);
            }
            if let Some(after) = self.value_end(value, *cursor, syntax)? {
                *cursor = after;
                return Ok(true);
            }
            value.quotes_tags |= cursor.sees_any(&[self.tags.name_open, self.tags.key_open])?;
            value.push(cursor.take_char());
        }
    }

    /// If the value ends at `cursor`, gives the position after its closing tag.
    fn value_end<'a>(&self, value: &OpenValue, cursor: Cursor<'a>, syntax: &CallSyntax) -> Decided<Option<Cursor<'a>>> {
        let mut next_line = cursor;
        let starts_line = next_line.eat("\n")? || value.is_empty;

        let mut after = if self.tags.has_line_breaks { next_line } else { cursor };
        if after.eat(self.tags.value_close)? {
            after.skip_gap()?;
            let has_ended = if value.quotes_tags && !syntax.is_constrained {
                after.is_at_end()?
                    || self.sees_new_parameter(value, after, syntax)?
                    || self.sees_end_of_calls(after, syntax)?
            } else {
                after.is_at_end()? || self.sees_unquoted_tag(after, syntax)?
            };
            return Ok(has_ended.then_some(after));
        }
        // A grammar lets no closing tag go missing.
        if syntax.is_constrained {
            return Ok(None);
        }
        let may_start_key = starts_line || !self.tags.has_line_breaks;
        let has_ended = (may_start_key && self.sees_new_parameter(value, next_line, syntax)?)
            || self.sees_end_of_calls(next_line, syntax)?;
        Ok(has_ended.then_some(next_line))
    }

    /// Whether a tag comes next that may follow a value. One that is followed by a quote stands in a string literal.
    fn sees_unquoted_tag(&self, mut cursor: Cursor, syntax: &CallSyntax) -> Decided<bool> {
        if cursor.sees_any(&[self.tags.key_open, KEY_AS_ATTRIBUTE])? {
            return Ok(read_key(self.tags, &mut cursor)?.is_some());
        }
        let tags = [self.tags.function_close, syntax.format.close, syntax.format.open, self.tags.name_open];
        if !cursor.eat_any(&tags)? {
            return Ok(false);
        }
        cursor.eat(syntax.format.close)?;
        Ok(!cursor.sees_any(&["\"", "'", "`", "\\"])?)
    }

    /// Whether the key of a parameter comes next that the call still lacks.
    fn sees_new_parameter(&self, value: &OpenValue, mut cursor: Cursor, syntax: &CallSyntax) -> Decided<bool> {
        let start = cursor;
        let Some(key) = read_key(self.tags, &mut cursor)? else { return Ok(false) };
        let declared = syntax.tool(&self.name).and_then(|tool| tool.properties()).filter(|keys| !keys.is_empty());
        let written = cursor.since(start);
        let is_plausible = declared.is_none_or(|declared| declared.contains_key(key))
            || (written.ends_with('\n') && !value.quotes_tags);
        Ok(is_plausible && written.contains(self.tags.value_open) && !self.keys.contains(key))
    }

    /// Whether the call's closing tags come next, and after them another call or the end of the turn.
    fn sees_end_of_calls(&self, mut cursor: Cursor, syntax: &CallSyntax) -> Decided<bool> {
        let mut is_closed = false;
        for tag in [self.tags.function_close, syntax.format.close] {
            if cursor.eat(tag)? {
                is_closed = true;
                cursor.skip_gap()?;
            }
        }
        Ok(is_closed && (cursor.is_at_end()? || cursor.sees_any(&[syntax.format.open, self.tags.name_open])?))
    }

    /// Whether the call is whole if its arguments end at `cursor`.
    fn is_closed_at(&self, cursor: Cursor, syntax: &CallSyntax) -> Decided<bool> {
        if !cursor.is_at_end()? {
            let Tags { function_close, name_open, .. } = *self.tags;
            return cursor.sees_any(&[function_close, name_open, syntax.format.close, syntax.format.open]);
        }
        // The end token may stand in for the outer closing tag alone, and only if no required argument is missing.
        let tool = syntax.tool(&self.name).filter(|_| self.tags.function_close.is_empty());
        Ok(tool.is_some_and(|tool| tool.required().all(|key| self.keys.contains(key))))
    }
}

impl OpenValue {
    fn push(&mut self, text: &str) {
        self.held.push_str(text);
        self.is_empty &= text.is_empty();
    }

    /// The JSON that is certain by now.
    fn take_json(&mut self, has_ended: bool) -> String {
        let mut json = String::new();
        if !self.is_streaming {
            if !self.argument_type.is_surely_string(&self.held) {
                return if has_ended { self.argument_type.to_json(&self.held) } else { json };
            }
            self.is_streaming = true;
            json.push('"');
        }
        push_escaped(&mut json, &take(&mut self.held));
        if has_ended {
            json.push('"');
        }
        json
    }
}

/// Whether the first argument of a call comes next.
pub fn sees_key(tags: &Tags, mut cursor: Cursor) -> Decided<bool> {
    Ok(read_key(tags, &mut cursor)?.is_some())
}

/// Reads the tags of a key, up to the first character of its value.
fn read_key<'a>(tags: &Tags, cursor: &mut Cursor<'a>) -> Decided<Option<&'a str>> {
    if !cursor.eat_any(&[tags.key_open, KEY_AS_ATTRIBUTE])? {
        return Ok(None);
    }
    let Some(key) = cursor.take_name(|character| character != '<' && character != '>')? else { return Ok(None) };
    // One of the two tags between a key and its value may be missing.
    let is_key_closed = cursor.eat(tags.key_close)?;
    let mut ahead = *cursor;
    if !tags.value_open.is_empty() {
        ahead.skip_gap()?;
    }
    if ahead.eat(tags.value_open)? {
        *cursor = ahead;
    } else if !is_key_closed {
        return Ok(None);
    }
    if tags.has_line_breaks {
        cursor.eat("\n")?;
    }
    Ok(Some(key.trim().trim_matches('"')))
}
