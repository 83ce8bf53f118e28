//! Tool calls in the text of a reply. Each family writes them in its own format; all come out as a name and JSON.
//!
//! [`CallParser`] looks for the start of a call, and hands the call to the parser of JSON, tagged or named calls.
//! The first two are read in any format's tags, because models mix up the formats that they were trained on.

mod argument_type;
mod cursor;
mod fallback_prompt;
mod format;
mod json;
mod json_reader;
mod named;
mod parser;
mod tagged;
mod tool;
mod untagged;

#[cfg(feature = "grammar")]
pub use argument_type::{is_free_text, type_name};
pub use cursor::{Cursor, Decided};
pub use fallback_prompt::with_tools_as_text;
#[cfg(any(test, feature = "grammar"))]
pub use format::Body;
pub use format::CallFormat;
#[cfg(feature = "grammar")]
pub use format::{ARGUMENTS_TAG, CALL_ID_TAG, NAME_PREFIX, RAW_QUOTE, Tags};
#[cfg(feature = "grammar")]
pub use json_reader::ends_bare_key;
pub use named::NamedCall;
pub use parser::CallParser;
pub use tool::{Tool, Tools};
#[cfg(feature = "grammar")]
pub use tool::{check_json_size, resolve_reference};

/// What the parsers need to know about the calls of one request.
#[derive(Clone, Debug)]
pub struct CallSyntax {
    pub format: CallFormat,
    /// The tools that may be called.
    pub tools: Tools,
    /// Whether a grammar holds the calls to their format.
    pub is_constrained: bool,
    /// Whether a reply that is only JSON may be a call. It may not if the answer has to be JSON anyway.
    pub reads_untagged_calls: bool,
}

impl CallSyntax {
    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

/// How the parser of one call came to its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallEnding {
    /// The model closed the call, and its arguments have been given out.
    Closed,
    /// The call broke off, or goes on with text that cannot be repaired.
    Malformed,
    /// It was no call after all, and has been given out as text.
    NoCall,
}

/// What a reply's text turns into.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    /// A call of this function begins.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
    /// The latest call ends. `is_closed` is false if it is malformed or was cut short.
    CallEnd {
        is_closed: bool,
    },
}

/// Collects pieces. It leaves out empty ones, and joins neighbours of one kind.
#[derive(Clone, Debug, Default)]
pub struct Pieces(pub Vec<Piece>);

impl Pieces {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn text(&mut self, text: &str) {
        match self.0.last_mut() {
            _ if text.is_empty() => {}
            Some(Piece::Text(last)) => last.push_str(text),
            _ => self.0.push(Piece::Text(text.into())),
        }
    }

    fn begin_call(&mut self, name: &str) {
        self.0.push(Piece::Call(name.into()));
    }

    pub fn arguments(&mut self, json: &str) {
        match self.0.last_mut() {
            _ if json.is_empty() => {}
            Some(Piece::Arguments(last)) => last.push_str(json),
            _ => self.0.push(Piece::Arguments(json.into())),
        }
    }

    pub fn end_call(&mut self, is_closed: bool) {
        self.0.push(Piece::CallEnd { is_closed });
    }
}
