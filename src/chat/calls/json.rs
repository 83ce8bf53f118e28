//! Parses a call that is a JSON object, such as `{"name": "f", "arguments": {"a": 1}}`.
//!
//! The arguments are streamed if the name comes before them. Their closing brace is held back until the call ends
//! well, so that a client which sees only the arguments cannot take a broken call for a whole one.

use std::mem::take;

use serde_json::Value;

use super::cursor::{Cursor, Decided};
use super::format::Tags;
use super::json_reader::{JsonEnd, JsonReader, repaired};
use super::{CallEnding, CallSyntax, Pieces};

const NAME_KEYS: [&str; 2] = ["name", "function"];
const ARGUMENTS_KEYS: [&str; 3] = ["arguments", "parameters", "args"];
/// Models copy these keys from OpenAI's format. They say nothing about the call.
const IGNORED_KEYS: [&str; 2] = ["type", "id"];

/// What an object needs in order to count as a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// It stands in a call's tags in the answer, so any name will do. The client reports one that it does not know.
    AnyName,
    /// It names an offered tool.
    OfferedName,
    /// It names an offered tool, and has no key that a call does not have. Any JSON answer could have a `name`.
    OfferedNameAndKeys,
}

/// The member of the call's object whose value is being read.
#[derive(Clone, Debug)]
struct Member {
    key: String,
    reader: JsonReader,
    /// The value so far. The arguments' object goes to [`JsonCall::unsent`] instead.
    json: String,
    is_arguments_object: bool,
}

#[derive(Clone, Debug)]
pub struct JsonCall {
    evidence: Evidence,
    /// All that has been read, until the call is announced. It goes out as text if no call comes of it.
    raw: String,
    /// How many braces are open around the members. Models double them, and nest a call under `function`.
    depth: usize,
    member: Option<Member>,
    name: Option<String>,
    is_announced: bool,
    /// Whether the arguments have begun.
    has_arguments: bool,
    /// Whether the arguments have a member, so that a further one needs a comma.
    has_any_argument: bool,
    /// The JSON of the arguments that has not been given out, without their closing brace.
    unsent: String,
    /// The keys and values that stand beside the arguments instead of among them.
    stray_members: Vec<(String, String)>,
}

impl JsonCall {
    /// Starts before the call's opening brace. `opening` is the text that led up to it.
    pub fn new(evidence: Evidence, opening: String) -> Self {
        Self {
            evidence,
            raw: opening,
            depth: 0,
            member: None,
            name: None,
            is_announced: false,
            has_arguments: false,
            has_any_argument: false,
            unsent: String::new(),
            stray_members: Vec::new(),
        }
    }

    /// Starts before the opening brace of the arguments, in a call whose name stood in tags.
    pub fn with_name(name: &str) -> Self {
        let mut call = Self { name: Some(name.into()), depth: 1, ..Self::new(Evidence::AnyName, String::new()) };
        call.begin_member(ARGUMENTS_KEYS[0], true);
        call
    }

    pub fn read(&mut self, cursor: &mut Cursor, syntax: &CallSyntax, out: &mut Pieces) -> Decided<CallEnding> {
        loop {
            let start = *cursor;
            let progress = match self.member {
                Some(_) => self.read_value(cursor, syntax),
                None => self.read_between_members(cursor, syntax),
            };
            if !self.is_announced {
                self.raw.push_str(cursor.since(start));
            }
            let is_closed = matches!(progress, Ok(Some(CallEnding::Closed)));
            if is_closed {
                self.close_arguments(syntax);
            }
            self.send(is_closed, out);
            match progress? {
                None => {}
                Some(ending) if self.is_announced => return Ok(ending),
                Some(_) => {
                    out.text(&take(&mut self.raw));
                    return Ok(CallEnding::NoCall);
                }
            }
        }
    }

    /// Gives out what is held when the token limit cuts the reply. `undecided` is the text that has not been read.
    pub fn cut(&mut self, undecided: &str, out: &mut Pieces) {
        if !self.is_announced {
            out.text(&(take(&mut self.raw) + undecided));
            return;
        }
        if !self.has_arguments {
            // Clients read empty arguments as `{}`.
            out.arguments("{");
        } else if self.member.as_ref().is_some_and(|member| member.is_arguments_object) {
            out.arguments(undecided);
        }
        out.end_call(false);
    }

    /// Announces the call once it is certain, and then gives out the arguments so far.
    fn send(&mut self, is_closed: bool, out: &mut Pieces) {
        let is_certain = self.evidence != Evidence::OfferedNameAndKeys || self.has_arguments || is_closed;
        if let Some(name) = self.name.as_ref().filter(|_| is_certain && !self.is_announced) {
            out.begin_call(name);
            self.is_announced = true;
        }
        if self.is_announced {
            out.arguments(&take(&mut self.unsent));
        }
    }

    /// Reads one bracket, comma or key. It gives the ending if the call ends there.
    fn read_between_members(&mut self, cursor: &mut Cursor, syntax: &CallSyntax) -> Decided<Option<CallEnding>> {
        cursor.take_while(|character| character.is_whitespace() || character == ',');
        if self.name.is_none() && cursor.eat("{")? {
            self.depth += 1;
            return Ok(None);
        }
        if cursor.eat("}")? {
            self.depth -= 1;
            return Ok((self.depth == 0).then_some(CallEnding::Closed));
        }
        // The call's own closing brace is often missing after that of the arguments.
        let enders = [syntax.format.close, syntax.format.open, Tags::XML.function_close, "]"];
        if self.has_arguments && (cursor.sees_any(&enders)? || cursor.is_at_end()?) {
            return Ok(Some(CallEnding::Closed));
        }

        let mut ahead = *cursor;
        let Some(key) = read_key(&mut ahead)? else { return Ok(Some(self.malformed())) };
        let is_object = ahead.sees("{")?;
        let is_known = [&NAME_KEYS[..], &ARGUMENTS_KEYS, &IGNORED_KEYS].concat().contains(&key);
        if !is_known && self.evidence == Evidence::OfferedNameAndKeys && !self.is_announced {
            return Ok(Some(CallEnding::NoCall));
        }
        if self.has_arguments && ARGUMENTS_KEYS.contains(&key) {
            return Ok(Some(self.malformed()));
        }
        *cursor = ahead;
        let opens_nested_call = key == "function" && is_object && self.name.is_none();
        if !opens_nested_call {
            self.begin_member(key, is_object);
        }
        Ok(None)
    }

    fn begin_member(&mut self, key: &str, is_object: bool) {
        let is_arguments_object = is_object && ARGUMENTS_KEYS.contains(&key);
        self.has_arguments |= is_arguments_object;
        let reader = JsonReader::default();
        self.member = Some(Member { key: key.into(), reader, json: String::new(), is_arguments_object });
    }

    /// Reads more of a member's value. It gives the ending if the call ends there.
    fn read_value(&mut self, cursor: &mut Cursor, syntax: &CallSyntax) -> Decided<Option<CallEnding>> {
        let Some(member) = &mut self.member else { return Ok(None) };
        let progress = member.reader.read(cursor, &mut member.json);
        if member.is_arguments_object {
            self.has_any_argument |= member.json.contains('"');
            self.unsent.push_str(&take(&mut member.json));
        }
        if progress? == JsonEnd::Malformed {
            // A closing tag shows that the model meant the call to end here, even if it forgot the brackets.
            match member.reader.missing_closers().filter(|_| member.is_arguments_object) {
                Some(closers) if cursor.sees(syntax.format.close)? => self.unsent.push_str(&closers),
                _ => return Ok(Some(self.malformed())),
            }
        }
        let Some(Member { key, json, is_arguments_object, .. }) = self.member.take() else { return Ok(None) };
        if is_arguments_object {
            self.unsent.pop();
        } else if ARGUMENTS_KEYS.contains(&&*key) {
            return Ok(self.take_other_arguments(json));
        } else if NAME_KEYS.contains(&&*key) && self.name.is_none() {
            let is_accepted = |name: &String| self.evidence == Evidence::AnyName || syntax.tool(name).is_some();
            self.name = serde_json::from_str(&json).ok().filter(|name: &String| !name.is_empty() && is_accepted(name));
            return Ok(self.name.is_none().then_some(CallEnding::NoCall));
        } else {
            self.stray_members.push((key, json));
        }
        Ok(None)
    }

    /// Takes arguments that are not written as an object: a string that holds one, or something that means none.
    fn take_other_arguments(&mut self, json: String) -> Option<CallEnding> {
        let text = serde_json::from_str(&json).unwrap_or_else(|_| json.clone());
        let object = if ["", "null", "[]"].contains(&text.trim()) { Some("{}".into()) } else { repaired(&text) };
        let opened = object.as_deref().and_then(|object| object.strip_suffix('}'));
        self.has_arguments = true;
        self.has_any_argument = opened.is_some_and(|opened| opened.contains('"'));
        self.unsent.push_str(opened.unwrap_or(&json));
        opened.is_none().then_some(CallEnding::Malformed)
    }

    /// Ends the arguments, after the stray members that belong among them.
    fn close_arguments(&mut self, syntax: &CallSyntax) {
        let declared = self.name.as_ref().and_then(|name| syntax.tool(name)?.properties());
        if !self.has_arguments {
            self.unsent.push('{');
        }
        for (key, json) in take(&mut self.stray_members) {
            let is_declared = declared.is_some_and(|declared| declared.contains_key(&key));
            let is_of_call = IGNORED_KEYS.contains(&&*key) || NAME_KEYS.contains(&&*key);
            let is_argument = if self.has_arguments { is_declared && !is_of_call } else { is_declared || !is_of_call };
            if is_argument {
                let comma = if self.has_any_argument { ", " } else { "" };
                self.unsent.push_str(&format!("{comma}{}: {json}", Value::from(key)));
                self.has_any_argument = true;
            }
        }
        self.unsent.push('}');
    }

    /// Leaves the arguments so that they cannot be read as an object, whatever text is added to them.
    fn malformed(&mut self) -> CallEnding {
        if !self.has_arguments {
            self.unsent.push('{');
        }
        match self.member.take() {
            Some(member) if member.is_arguments_object => {}
            Some(member) => self.unsent.push_str(&format!("}}, {}: {}", Value::from(member.key), member.json)),
            None => self.unsent.push_str("}, "),
        }
        CallEnding::Malformed
    }
}

/// Reads a key, with or without quotes, up to its value.
fn read_key<'a>(cursor: &mut Cursor<'a>) -> Decided<Option<&'a str>> {
    cursor.eat_any(&["\"", "'"])?;
    let key = cursor.take_name(|character| character.is_alphanumeric() || "_-.$".contains(character))?;
    cursor.eat_any(&["\"", "'"])?;
    cursor.skip_gap()?;
    if !cursor.eat(":")? {
        return Ok(None);
    }
    cursor.skip_gap()?;
    Ok(key.filter(|key| !key.is_empty()))
}
