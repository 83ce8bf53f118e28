//! The grammar of a reply in Harmony: a message of reasoning, and then a final message or a call.
//!
//! llguidance's lexer does not backtrack, so each tag and each word of a header is a literal of its own.

use super::{ANY_TEXT, Writer, literal, text_without};
use crate::Result;
use crate::chat::reply::ReplyStart;
use crate::chat::reply::harmony::{CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, START};

impl Writer<'_> {
    pub(super) fn harmony_reply(&mut self) -> Result<String> {
        let [channel, message, end, start] = [CHANNEL, MESSAGE, END, START].map(literal);
        let next_header = format!(r#"{start} "assistant""#);
        let message_rest = format!("{} {next_header}", self.text_until(END));
        let (must_call, json) = (self.constraint.must_call(), self.json_answer()?);

        let mut call = None;
        if !self.constraint.tools.is_empty() {
            let recipient = literal(&format!(" to={FUNCTIONS}"));
            call = Some(format!(r#"({channel} "commentary")? {recipient} {}"#, self.any_call()?));
        }
        // After an `<|end|>` in the answer, a call could follow that is not held to its schema.
        let text = if call.is_some() { self.add_terminal(text_without(END)) } else { ANY_TEXT.into() };
        let answer = format!(r#"{channel} "final" {} {message} {}"#, content_type(), json.as_ref().unwrap_or(&text));
        let last_messages = match &call {
            None => answer,
            Some(call) if must_call => call.clone(),
            Some(call) if json.is_some() => format!("{answer} | {call}"),
            // A commentary without a recipient tells the user what the model is about to do.
            Some(call) => format!(r#"({channel} "commentary" {message} {message_rest})? ({answer} | {call})"#),
        };
        Ok(match self.constraint.start {
            ReplyStart::MayReason => format!(r#"({channel} "analysis" {message} {message_rest})? ({last_messages})"#),
            ReplyStart::InReasoning | ReplyStart::ContinuedReasoning => format!("{message_rest} ({last_messages})"),
            ReplyStart::NoReasoning => last_messages,
            ReplyStart::ContinuedAnswer if must_call => format!("{end} {next_header} {last_messages}"),
            ReplyStart::ContinuedAnswer => text,
        })
    }
}

/// A call from the function's name on. The channel may come after the name, as the template writes it.
pub fn call_from_name(name: &str, arguments: &str) -> String {
    let [name, channel, message] = [name, CHANNEL, MESSAGE].map(literal);
    format!(r#"{name} ({channel} "commentary")? {} {message} {arguments}"#, content_type())
}

/// The part of a header that may say that the body is JSON.
fn content_type() -> String {
    let spellings = [" json".into(), format!(" {CONSTRAIN}json"), format!("{CONSTRAIN}json")];
    format!("({})?", spellings.map(|spelling| literal(&spelling)).join(" | "))
}
