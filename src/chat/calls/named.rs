//! Parses the arguments of a call that has its name before them, as in the formats of Mistral, Gemma 4 and Harmony.
//!
//! These formats may have no closing tag, so the call ends with its object. The closing brace is held back until the
//! next character shows that it did not stand inside a string whose quotes went wrong.

use super::cursor::{Cursor, Decided};
use super::format::Body;
use super::json_reader::{JsonEnd, JsonReader};
use super::{CallEnding, CallSyntax, Pieces};

/// This follows the members of a malformed call, so that no further text can make them an object.
const BROKEN_END: &str = "}, ";

/// Where the parser is, relative to the object of the arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Before,
    Inside,
    After,
}

#[derive(Clone, Debug)]
pub struct NamedCall {
    reader: JsonReader,
    place: Place,
    /// Whether the tool declares no parameter, so that the model may leave the object out.
    takes_nothing: bool,
}

impl NamedCall {
    /// Announces a call whose name has been read.
    pub fn begin(name: &str, syntax: &CallSyntax, out: &mut Pieces) -> Self {
        out.begin_call(name);
        let has_bare_keys = syntax.format.body == Body::BareKeys;
        Self {
            reader: if has_bare_keys { JsonReader::with_bare_keys() } else { JsonReader::default() },
            place: Place::Before,
            takes_nothing: syntax.tool(name).is_some_and(|tool| tool.properties().is_none_or(|keys| keys.is_empty())),
        }
    }

    pub fn read(&mut self, cursor: &mut Cursor, syntax: &CallSyntax, out: &mut Pieces) -> Decided<CallEnding> {
        if self.place == Place::Before {
            cursor.take_while(char::is_whitespace);
            if !cursor.sees("{")? {
                let is_whole = self.takes_nothing && cursor.is_at_end()?;
                out.arguments("{");
                return Ok(end(is_whole, out));
            }
            self.place = Place::Inside;
        }
        if self.place == Place::Inside {
            if !self.read_object(cursor, syntax, out)? {
                return Ok(CallEnding::Malformed);
            }
            self.place = Place::After;
        }
        if syntax.is_constrained {
            return Ok(end(true, out));
        }
        cursor.take_while(|character| character.is_whitespace() || character == '}');
        let goes_on = cursor.peek()?.is_some_and(|next| "\"',:)".contains(next));
        Ok(end(!goes_on, out))
    }

    /// Gives out what is held when the token limit cuts the reply. `undecided` is the text that has not been read.
    pub fn cut(&self, undecided: &str, out: &mut Pieces) {
        match self.place {
            // Clients read empty arguments as `{}`.
            Place::Before => out.arguments("{"),
            Place::Inside => out.arguments(undecided),
            Place::After => {}
        }
        out.end_call(false);
    }

    /// Gives out the object without its closing brace, and says whether it is whole.
    fn read_object(&mut self, cursor: &mut Cursor, syntax: &CallSyntax, out: &mut Pieces) -> Decided<bool> {
        let mut json = String::new();
        let is_whole = self.reader.read(cursor, &mut json).and_then(|end| match self.reader.missing_closers() {
            _ if end == JsonEnd::Whole => Ok(true),
            // A closing tag shows that the model meant the call to end here, even if it forgot the brackets.
            Some(closers) if cursor.sees(syntax.format.close)? => {
                json.push_str(&closers);
                Ok(true)
            }
            _ => Ok(false),
        });
        if matches!(is_whole, Ok(true)) {
            json.pop();
        }
        out.arguments(&json);
        is_whole
    }
}

fn end(is_whole: bool, out: &mut Pieces) -> CallEnding {
    out.arguments(if is_whole { "}" } else { BROKEN_END });
    if is_whole { CallEnding::Closed } else { CallEnding::Malformed }
}
