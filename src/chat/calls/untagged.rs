//! Recognises a reply that consists of JSON calls without their opening tag.
//!
//! Llama always writes its call so, and other models slip into it. The calls must name offered tools, and only
//! punctuation and code fences may stand around them, since an answer may well show a call as an example.

use super::cursor::{Cursor, Decided};
use super::json::{Evidence, JsonCall};
use super::{CallEnding, CallSyntax, Pieces};

/// What models put around untagged calls. A literal comes before any that it starts with.
const WRAPPERS: [&str; 7] = ["```json", "```xml", "```tool_call", "```tool_code", "```", "<tools>", "</tools>"];

#[derive(Clone, Debug, Default)]
pub struct UntaggedCalls {
    /// The call that is being read.
    pub call: Option<JsonCall>,
    /// The calls so far, which are held until the reply is known to have nothing else.
    pub pieces: Pieces,
}

impl UntaggedCalls {
    /// Reads on, and decides whether the reply, which begins at `start`, consists of calls.
    ///
    /// In a format that has no tags, it decides at the first brace and leaves [`Self::call`] to the caller. That call
    /// is then streamed, or given out as text if it is none.
    pub fn read<'a>(&mut self, start: Cursor<'a>, cursor: &mut Cursor<'a>, syntax: &CallSyntax) -> Decided<bool> {
        loop {
            if let Some(call) = &mut self.call {
                if call.read(cursor, syntax, &mut self.pieces)? != CallEnding::Closed {
                    return Ok(false);
                }
                self.pieces.end_call(true);
                self.call = None;
            }
            let has_called = !self.pieces.is_empty();
            cursor.take_while(|character| character.is_whitespace() || "[],;".contains(character));
            if cursor.is_at_end()? {
                return Ok(has_called);
            }
            if cursor.sees("{")? {
                let is_streamed = syntax.format.open.is_empty();
                let opening = if is_streamed { cursor.since(start) } else { "" };
                self.call = Some(JsonCall::new(Evidence::OfferedNameAndKeys, opening.into()));
                if is_streamed {
                    return Ok(true);
                }
                continue;
            }
            let is_call_tag = has_called && cursor.eat_any(&[syntax.format.close, syntax.format.open])?;
            if !is_call_tag && !skip_wrapper(cursor)? {
                return Ok(false);
            }
        }
    }
}

/// Moves past a code fence or the like, if one comes next.
pub fn skip_wrapper(cursor: &mut Cursor) -> Decided<bool> {
    cursor.eat_any(&WRAPPERS)
}
