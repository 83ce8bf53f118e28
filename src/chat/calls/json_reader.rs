//! Streams one JSON value, and repairs the slips that have only one reading.
//!
//! Valid JSON passes through unchanged. These slips are repaired:
//!
//! - raw line breaks and other control characters in a string;
//! - a backslash that starts no escape, as in `\d`, which is kept as a backslash;
//! - pairs of unescaped quotes inside the value of a member, as in `"say "hi" now"`;
//! - a trailing comma, and a missing comma between members;
//! - Python's single quotes, `True`, `False` and `None`, and keys without quotes.
//!
//! It also translates Gemma 4's notation, which differs from JSON only in its keys and its strings.
//!
//! serde_json cannot do this job: it neither streams part of a value nor reads anything but strict JSON.

use serde_json::Value;

use super::cursor::{Cursor, Decided};
use super::format::RAW_QUOTE;

/// How reading a value ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JsonEnd {
    Whole,
    /// The cursor stands at text that cannot continue the value, or at the end of the turn.
    Malformed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Expected {
    #[default]
    Value,
    Key,
    Colon,
    /// A comma or a closing bracket comes next.
    Separator,
}

#[derive(Clone, Copy, Debug)]
struct OpenString {
    quote: char,
    /// Whether an unescaped quote inside the string still waits for its partner.
    in_quotation: bool,
}

#[derive(Clone, Debug, Default)]
pub struct JsonReader {
    /// The closing brackets of the open objects and arrays, the innermost last.
    closers: Vec<char>,
    expected: Expected,
    string: Option<OpenString>,
    /// Whether a key may be any bare text, and a string may stand between two [`RAW_QUOTE`]s.
    has_bare_keys: bool,
    is_in_raw_string: bool,
}

/// Whether `character` cannot be part of a bare key.
pub fn ends_bare_key(character: char) -> bool {
    matches!(character, ',' | '{' | '}' | '[' | ']' | '<' | '"' | '\n')
}

/// The valid JSON that all of `text` stands for, if it can be repaired.
pub fn repaired(text: &str) -> Option<String> {
    let mut cursor = Cursor::new(text.trim(), true);
    let mut json = String::new();
    let end = JsonReader::default().read(&mut cursor, &mut json).ok()?;
    (end == JsonEnd::Whole && cursor.rest().is_empty()).then_some(json)
}

/// Appends `text` as it is written between the quotes of a JSON string.
pub fn push_escaped(json: &mut String, text: &str) {
    let quoted = Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

impl JsonReader {
    /// Makes a reader that takes Gemma 4's notation besides JSON.
    pub fn with_bare_keys() -> Self {
        Self { has_bare_keys: true, ..Self::default() }
    }

    /// Reads as far as it can, and appends valid JSON to `json`.
    pub fn read(&mut self, cursor: &mut Cursor, json: &mut String) -> Decided<JsonEnd> {
        while !(self.closers.is_empty() && self.expected == Expected::Separator) {
            let is_valid = match self.string {
                Some(string) => self.read_in_string(string, cursor, json)?,
                None if self.is_in_raw_string => self.read_in_raw_string(cursor, json)?,
                None => self.read_token(cursor, json)?,
            };
            if !is_valid {
                return Ok(JsonEnd::Malformed);
            }
        }
        Ok(JsonEnd::Whole)
    }

    /// The closing brackets that would make the value whole, if nothing else is missing.
    pub fn missing_closers(&self) -> Option<String> {
        (self.expected == Expected::Separator).then(|| self.closers.iter().rev().collect())
    }

    /// Reads white space and one token outside a string, and says whether the token may stand there.
    fn read_token(&mut self, cursor: &mut Cursor, json: &mut String) -> Decided<bool> {
        json.push_str(cursor.take_while(|character| matches!(character, ' ' | '\t' | '\n' | '\r')));
        let Some(next) = cursor.peek()? else { return Ok(false) };
        let closer = self.closers.last().copied();
        let in_object = closer == Some('}');
        let item = if in_object { Expected::Key } else { Expected::Value };
        match (self.expected, next) {
            (expected, _) if Some(next) == closer && (expected == item || expected == Expected::Separator) => {
                self.closers.pop();
                self.expected = Expected::Separator;
            }
            (Expected::Value, '{') => {
                self.closers.push('}');
                self.expected = Expected::Key;
            }
            (Expected::Value, '[') => self.closers.push(']'),
            (Expected::Value | Expected::Key, '"' | '\'') => {
                self.string = Some(OpenString { quote: next, in_quotation: false });
                cursor.take_char();
                json.push('"');
                return Ok(true);
            }
            (Expected::Value | Expected::Key, '<') if self.has_bare_keys && cursor.eat(RAW_QUOTE)? => {
                self.is_in_raw_string = true;
                json.push('"');
                return Ok(true);
            }
            (Expected::Key, _) if self.has_bare_keys => return self.read_bare_key(cursor, json),
            (Expected::Value | Expected::Key, _) => return self.read_word(cursor, json),
            (Expected::Colon, ':') => self.expected = Expected::Value,
            (Expected::Separator, ',') => {
                let mut ahead = *cursor;
                ahead.take_char();
                ahead.skip_gap()?;
                if ahead.peek()? == closer {
                    *cursor = ahead;
                    return Ok(true);
                }
                self.expected = item;
            }
            (Expected::Separator, '"') if in_object => {
                json.push(',');
                self.expected = Expected::Key;
                return Ok(true);
            }
            _ => return Ok(false),
        }
        json.push_str(cursor.take_char());
        Ok(true)
    }

    /// Reads a number, a keyword or a key without quotes.
    fn read_word(&mut self, cursor: &mut Cursor, json: &mut String) -> Decided<bool> {
        let mut ahead = *cursor;
        let word = ahead.take_name(|character| character.is_alphanumeric() || "_+-.".contains(character))?;
        match word.unwrap_or_default() {
            "" => return Ok(false),
            key if self.expected == Expected::Key => json.push_str(&format!("\"{key}\"")),
            "true" | "True" => json.push_str("true"),
            "false" | "False" => json.push_str("false"),
            "null" | "None" => json.push_str("null"),
            number if number.parse::<serde_json::Number>().is_ok() => json.push_str(number),
            _ => return Ok(false),
        }
        *cursor = ahead;
        self.end_scalar();
        Ok(true)
    }

    /// Reads a key up to its colon. A key may have colons itself if a string or a bracket follows it.
    fn read_bare_key(&mut self, cursor: &mut Cursor, json: &mut String) -> Decided<bool> {
        let mut ahead = *cursor;
        let run = ahead.take_heading(|character| !ends_bare_key(character))?.unwrap_or_default();
        let key = run.trim_end().strip_suffix(':').or_else(|| Some(run.split_once(':')?.0));
        let Some(key) = key.filter(|key| !key.is_empty()) else { return Ok(false) };
        json.push_str(&Value::from(key.trim()).to_string());
        *cursor = cursor.skipping(key.len());
        self.end_scalar();
        Ok(true)
    }

    /// Reads on in a string that has no escapes, and says whether the turn goes on.
    fn read_in_raw_string(&mut self, cursor: &mut Cursor, json: &mut String) -> Decided<bool> {
        push_escaped(json, cursor.take_until_start_of(&[RAW_QUOTE]));
        if cursor.is_at_end()? {
            return Ok(false);
        }
        if cursor.eat(RAW_QUOTE)? {
            self.is_in_raw_string = false;
            self.end_scalar();
            json.push('"');
        } else {
            push_escaped(json, cursor.take_char());
        }
        Ok(true)
    }

    /// Reads plain characters and then one that needs a decision, and says whether the string is still valid.
    fn read_in_string(&mut self, string: OpenString, cursor: &mut Cursor, json: &mut String) -> Decided<bool> {
        json.push_str(cursor.take_while(|character| !matches!(character, '"' | '\'' | '\\' | ..' ')));
        let Some(next) = cursor.peek()? else { return Ok(false) };
        let mut ahead = *cursor;
        let character = ahead.take_char();
        if next == '\\' {
            read_escape(string, &mut ahead, json)?;
        } else if next != string.quote {
            push_escaped(json, character);
        } else if string.in_quotation && ahead.sees(":")? {
            // What looked like a quotation is the key of the next member, so the string ended earlier.
            return Ok(false);
        } else if string.in_quotation || self.opens_quotation(string, ahead)? {
            self.string = Some(OpenString { in_quotation: !string.in_quotation, ..string });
            push_escaped(json, character);
        } else {
            self.string = None;
            self.end_scalar();
            json.push('"');
        }
        *cursor = ahead;
        Ok(true)
    }

    /// Whether the quote before `after` opens a quotation inside the string. In a key or an array nothing would show
    /// that such a guess was wrong, so it is made only in the value of a member.
    fn opens_quotation(&self, string: OpenString, after: Cursor) -> Decided<bool> {
        if string.quote != '"' || self.expected != Expected::Value || self.closers.last() != Some(&'}') {
            return Ok(false);
        }
        Ok(after.peek()?.is_some_and(|next| !next.is_whitespace() && !",:]}".contains(next)))
    }

    fn end_scalar(&mut self) {
        self.expected = if self.expected == Expected::Key { Expected::Colon } else { Expected::Separator };
    }
}

/// Reads what follows a backslash.
fn read_escape(string: OpenString, cursor: &mut Cursor, json: &mut String) -> Decided<()> {
    let mut ahead = *cursor;
    let next = ahead.peek()?;
    ahead.take_char();
    if next == Some('\'') && string.quote == '\'' {
        json.push('\'');
        *cursor = ahead;
        return Ok(());
    }
    let mut is_valid = next.is_some_and(|letter| "\"\\/bfnrtu".contains(letter));
    if next == Some('u') {
        for _ in 0..4 {
            is_valid = is_valid && ahead.peek()?.is_some_and(|digit| digit.is_ascii_hexdigit());
            ahead.take_char();
        }
    }
    json.push('\\');
    if is_valid {
        json.push_str(ahead.since(*cursor));
        *cursor = ahead;
    } else {
        json.push('\\');
    }
    Ok(())
}
