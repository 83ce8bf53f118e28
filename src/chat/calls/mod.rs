//! Tool calls in the text of a reply. Each family writes them in its own way; all come out as a name and JSON.

mod format;
mod json;
mod scanner;
mod schema;
mod stand_in;
mod tagged;
#[cfg(test)]
mod tests;

pub use format::{Body, CallFormat};
use json::JsonCalls;
use scanner::Scanner;
pub use schema::Tool;
#[cfg(feature = "grammar")]
pub use schema::is_free_text;
pub use stand_in::with_tools_as_text;
use tagged::TaggedCall;

/// What a reply's text turns into.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    /// A call of this function begins.
    Call(String),
    /// More of the latest call's JSON.
    Arguments(String),
    CallEnd,
}

#[derive(Clone, Debug)]
enum Place {
    /// White space next to a call belongs to the format.
    Text {
        after_call: bool,
    },
    Tagged(TaggedCall),
    Json(JsonCalls),
}

/// Whether the reader of a block of calls has come to its end.
enum Progress {
    NeedsText,
    Closed,
    /// It was no call after all, and has been given out as text.
    Abandoned,
}

/// Gives out nothing that later text could change, so the result is the same however the text is cut.
#[derive(Clone, Debug)]
pub struct CallParser {
    format: CallFormat,
    tools: Vec<Tool>,
    scanner: Scanner,
    place: Place,
}

impl CallParser {
    pub fn new(format: CallFormat, tools: Vec<Tool>) -> Self {
        // Without tags, only the start of a reply can be a call.
        let place =
            if format.open.is_empty() { Place::Json(JsonCalls::default()) } else { Place::Text { after_call: false } };
        Self { format, tools, scanner: Scanner::default(), place }
    }

    /// A call that the text breaks off in keeps its unfinished JSON, so that nobody takes it for whole.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        let Self { format, tools, scanner, place } = self;
        scanner.feed(text, is_last);
        let mut pieces = Vec::new();
        loop {
            let progress = match place {
                Place::Tagged(call) => call.read(scanner, format, tools, &mut pieces),
                Place::Json(calls) => calls.read(scanner, format, tools, &mut pieces),
                Place::Text { after_call } => {
                    if *after_call && scanner.skip_space().is_none() {
                        break;
                    }
                    *after_call = false;
                    let (text, opened) = scanner.until_spaced(format.open);
                    pieces.push(Piece::Text(text));
                    match (opened, format.body) {
                        (None, _) => break,
                        (Some(opening), Body::Tagged(tags)) => *place = Place::Tagged(TaggedCall::new(opening, tags)),
                        (Some(opening), _) => *place = Place::Json(JsonCalls::after(opening)),
                    }
                    continue;
                }
            };
            *place = match progress {
                Progress::NeedsText => break,
                Progress::Closed => Place::Text { after_call: true },
                Progress::Abandoned => Place::Text { after_call: false },
            };
        }
        pieces.retain(|piece| !matches!(piece, Piece::Text(text) | Piece::Arguments(text) if text.is_empty()));
        pieces
    }
}
