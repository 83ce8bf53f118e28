//! Splits streamed text into plain text and calls.

use std::mem::take;

use super::cursor::{Cursor, Decided};
use super::format::{ARGUMENTS_TAG, Body, CALL_ID_TAG, NAME_PREFIX, Tags};
use super::json::{Evidence, JsonCall};
use super::named::NamedCall;
use super::tagged::{TaggedCall, sees_key};
use super::tool::ends_name;
use super::untagged::{UntaggedCalls, skip_wrapper};
use super::{CallEnding, CallSyntax, Piece, Pieces};
use crate::FinishReason;

#[derive(Clone, Debug)]
enum State {
    /// The reply so far may consist of untagged calls. The parser keeps all its text, to read it again if it does not.
    Untagged(UntaggedCalls),
    /// The parser is in plain text. White space is held, because before a call it belongs to the format.
    Text {
        held_space: String,
    },
    Json(JsonCall),
    Tagged(TaggedCall),
    Named(NamedCall),
    /// The rest of a malformed call goes to its arguments as it was written, so that nothing is lost.
    Malformed,
    /// The parser skips what closes a call. `in_list` says that another JSON call may follow without a tag.
    AfterCall {
        in_list: bool,
    },
}

impl State {
    const TEXT: Self = Self::Text { held_space: String::new() };
}

/// A streaming parser of tool calls. It gives out nothing that later text could change, so the result is the same
/// however the text is cut.
#[derive(Clone, Debug)]
pub struct CallParser {
    syntax: CallSyntax,
    /// Whether a call in tags may name a tool that was not offered.
    accepts_any_name: bool,
    state: State,
    /// The text that the parser may still need.
    buffer: String,
    /// How many bytes of `buffer` have been read.
    position: usize,
}

impl CallParser {
    pub fn for_answer(syntax: &CallSyntax) -> Self {
        let state = if syntax.reads_untagged_calls { State::Untagged(UntaggedCalls::default()) } else { State::TEXT };
        Self { syntax: syntax.clone(), accepts_any_name: true, state, buffer: String::new(), position: 0 }
    }

    /// Reasoning is free text, in which only a tagged call of an offered tool counts.
    pub fn for_reasoning(syntax: &CallSyntax) -> Self {
        let syntax = CallSyntax { is_constrained: false, reads_untagged_calls: false, ..syntax.clone() };
        Self { accepts_any_name: false, ..Self::for_answer(&syntax) }
    }

    /// Whether the text so far ends inside a call, or inside what may turn out to be one.
    pub fn is_in_call(&self) -> bool {
        match &self.state {
            State::Untagged(calls) => calls.call.is_some(),
            State::Json(_) | State::Tagged(_) | State::Named(_) | State::Malformed => true,
            State::Text { .. } | State::AfterCall { .. } => false,
        }
    }

    /// Takes more text, and gives the pieces that are now certain. `ending` is set with the last text.
    pub fn push(&mut self, text: &str, ending: Option<FinishReason>) -> Vec<Piece> {
        let mut buffer = take(&mut self.buffer);
        buffer.push_str(text);
        let start = Cursor::new(&buffer, ending == Some(FinishReason::Stop));
        let mut cursor = start.skipping(self.position);
        let mut out = Pieces::default();

        self.read_untagged(start, &mut cursor, ending.is_some(), &mut out);
        while let Ok(Some(next)) = self.read(&mut cursor, &mut out) {
            self.state = next;
        }
        if ending.is_some() {
            self.flush(cursor.rest(), &mut out);
            self.position = 0;
            return out.0;
        }

        self.position = cursor.since(start).len();
        if !matches!(self.state, State::Untagged(_)) {
            buffer.drain(..take(&mut self.position));
        }
        self.buffer = buffer;
        out.0
    }

    /// Leaves the state `Untagged` once it is known whether the reply, which begins at `start`, consists of calls.
    fn read_untagged<'a>(&mut self, start: Cursor<'a>, cursor: &mut Cursor<'a>, is_last: bool, out: &mut Pieces) {
        let State::Untagged(calls) = &mut self.state else { return };
        self.state = match calls.read(start, cursor, &self.syntax) {
            Ok(true) => {
                *out = take(&mut calls.pieces);
                calls.call.take().map_or(State::AfterCall { in_list: true }, State::Json)
            }
            Err(_) if !is_last => return,
            _ => {
                *cursor = start;
                State::TEXT
            }
        };
    }

    /// Reads until the state changes, and gives the next state. It gives `None` if there is nothing more to do.
    fn read(&mut self, cursor: &mut Cursor, out: &mut Pieces) -> Decided<Option<State>> {
        let syntax = &self.syntax;
        let evidence = if self.accepts_any_name { Evidence::AnyName } else { Evidence::OfferedName };
        let (ending, in_list) = match &mut self.state {
            State::Untagged(_) => return Ok(None),
            State::Text { held_space } => return read_text(held_space, cursor, syntax, evidence, out),
            State::AfterCall { in_list } => return skip_call_end(in_list, cursor, syntax, evidence).map(Some),
            State::Malformed => return read_malformed(cursor, syntax, out).map(Some),
            State::Json(call) => (call.read(cursor, syntax, out)?, true),
            State::Tagged(call) => (call.read(cursor, syntax, out)?, false),
            State::Named(call) => (call.read(cursor, syntax, out)?, false),
        };
        Ok(Some(match ending {
            CallEnding::Closed => {
                out.end_call(true);
                State::AfterCall { in_list }
            }
            CallEnding::Malformed => State::Malformed,
            CallEnding::NoCall => State::TEXT,
        }))
    }

    /// Gives out what is held at the end of the reply. `undecided` is text whose meaning depended on what would follow.
    fn flush(&mut self, undecided: &str, out: &mut Pieces) {
        match &mut std::mem::replace(&mut self.state, State::TEXT) {
            State::Text { held_space } => out.text(&(take(held_space) + undecided)),
            State::Json(call) => call.cut(undecided, out),
            State::Tagged(call) => call.cut(out),
            State::Named(call) => call.cut(undecided, out),
            State::Malformed => out.end_call(false),
            State::Untagged(_) | State::AfterCall { .. } => {}
        }
    }
}

/// Gives out plain text until a call starts.
fn read_text(
    held_space: &mut String,
    cursor: &mut Cursor,
    syntax: &CallSyntax,
    evidence: Evidence,
    out: &mut Pieces,
) -> Decided<Option<State>> {
    loop {
        held_space.push_str(cursor.take_while(char::is_whitespace));
        if cursor.is_at_end()? {
            return Ok(None);
        }
        let mut ahead = *cursor;
        let next = match read_call_start(&mut ahead, syntax, evidence)? {
            Some(CallStart::Json) => State::Json(JsonCall::new(evidence, take(held_space) + ahead.since(*cursor))),
            Some(CallStart::JsonArguments { name }) => State::Json(JsonCall::with_name(name)),
            Some(CallStart::Tagged { tags, name }) => State::Tagged(TaggedCall::begin(tags, name, out)),
            Some(CallStart::Named { name }) => State::Named(NamedCall::begin(name, syntax, out)),
            None => {
                out.text(&take(held_space));
                out.text(cursor.take_char());
                out.text(cursor.take_while(|character| !matches!(character, '<' | '[') && !character.is_whitespace()));
                continue;
            }
        };
        *cursor = ahead;
        return Ok(Some(next));
    }
}

/// How a call starts.
enum CallStart<'a> {
    /// A JSON object with the name and the arguments follows.
    Json,
    /// The name stood in tags, and the arguments follow as a JSON object.
    JsonArguments { name: &'a str },
    /// The name stood in tags, and so do the arguments.
    Tagged { tags: &'static Tags, name: &'a str },
    /// The name stood before an object, with which the call ends.
    Named { name: &'a str },
}

/// Reads the start of a call. An opening tag that is not followed by the rest of a call is only mentioned.
fn read_call_start<'a>(
    cursor: &mut Cursor<'a>,
    syntax: &CallSyntax,
    evidence: Evidence,
) -> Decided<Option<CallStart<'a>>> {
    let is_wrapped = cursor.eat(syntax.format.open)?;
    if is_wrapped {
        cursor.skip_gap()?;
        let mut ahead = *cursor;
        skip_wrapper(&mut ahead)?;
        ahead.skip_gap()?;
        ahead.eat("[")?;
        ahead.skip_gap()?;
        if ahead.sees("{")? {
            *cursor = ahead;
            return Ok(Some(CallStart::Json));
        }
    }
    let tags = if cursor.eat(Tags::XML.name_open)? {
        &Tags::XML
    } else if is_wrapped && syntax.format.body == Body::Tagged(&Tags::PAIRS) {
        &Tags::PAIRS
    } else if is_wrapped && matches!(syntax.format.body, Body::NameAndJson | Body::BareKeys) {
        return read_name_before_object(cursor, syntax, evidence);
    } else {
        return Ok(None);
    };

    let name = cursor.take_name(|character| !ends_name(character))?.unwrap_or_default().trim().trim_matches('"');
    let is_offered = syntax.tool(name).is_some();
    if !(is_offered || is_plausible(name) && is_wrapped && evidence == Evidence::AnyName) {
        return Ok(None);
    }
    cursor.eat(tags.name_close)?;
    cursor.skip_gap()?;
    if cursor.sees("{")? {
        return Ok(Some(CallStart::JsonArguments { name }));
    }
    let goes_on = sees_key(tags, *cursor)?
        || cursor.sees_any(&[tags.function_close, syntax.format.close])?
        || (is_wrapped && is_offered && cursor.is_at_end()?);
    Ok(goes_on.then_some(CallStart::Tagged { tags, name }))
}

/// Reads `call:NAME` or `NAME[CALL_ID]ID[ARGS]`, in which only the name is needed. The API gives the call its own id.
fn read_name_before_object<'a>(
    cursor: &mut Cursor<'a>,
    syntax: &CallSyntax,
    evidence: Evidence,
) -> Decided<Option<CallStart<'a>>> {
    if syntax.format.body == Body::BareKeys {
        cursor.eat(NAME_PREFIX)?;
    }
    let heading = cursor.take_heading(|character| !ends_name(character))?.unwrap_or_default().trim();
    let name = heading.strip_suffix(ARGUMENTS_TAG).unwrap_or(heading);
    let name = name.split_once(CALL_ID_TAG).map_or(name, |(name, _)| name).trim();
    cursor.skip_gap()?;
    let is_offered = syntax.tool(name).is_some();
    let is_call = match cursor.peek()? {
        Some('{') => is_offered || (is_plausible(name) && evidence == Evidence::AnyName),
        next => is_offered && next.is_none(),
    };
    Ok(is_call.then_some(CallStart::Named { name }))
}

/// Whether `name` could be that of a function which was not offered.
fn is_plausible(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|character| character.is_alphanumeric() || "_-.:/".contains(character))
}

/// Adds the rest of a malformed call to its arguments.
fn read_malformed(cursor: &mut Cursor, syntax: &CallSyntax, out: &mut Pieces) -> Decided<State> {
    let tags = [syntax.format.close, syntax.format.open];
    loop {
        out.arguments(cursor.take_until_start_of(&tags));
        if cursor.is_at_end()? || cursor.sees_any(&tags)? {
            out.end_call(false);
            return Ok(State::AfterCall { in_list: false });
        }
        out.arguments(cursor.take_char());
    }
}

/// Skips the closing tags, punctuation and white space after a call.
fn skip_call_end(in_list: &mut bool, cursor: &mut Cursor, syntax: &CallSyntax, evidence: Evidence) -> Decided<State> {
    loop {
        cursor.take_while(|character| character.is_whitespace() || (*in_list && "]},;".contains(character)));
        if cursor.eat_any(&[Tags::XML.function_close, syntax.format.close])? {
            *in_list = false;
        } else if *in_list && cursor.sees("{")? {
            return Ok(State::Json(JsonCall::new(evidence, String::new())));
        } else if !*in_list || cursor.sees(syntax.format.open)? || !(cursor.eat("[")? || skip_wrapper(cursor)?) {
            return Ok(State::TEXT);
        }
    }
}
