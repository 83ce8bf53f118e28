//! Turns the tokens of one request into events.

use serde_json::Value;

use super::detokenizer::Detokenizer;
use super::parser::{Part, ReplyParser};
use super::stop::StopStrings;
use super::{Reply, ReplyEvent, ToolCall};
use crate::chat::calls::Piece;
use crate::chat::{Settings, Tokenizer};
use crate::{Error, FinishReason, Result};

/// Turns the tokens of one request into events. It holds back part of a character, a tag or a stop string until the
/// next tokens settle it, so nothing that it gives out is ever taken back. Clones share the tokenizer and the tools.
#[derive(Clone, Debug)]
pub struct ReplyDecoder {
    detokenizer: Option<Detokenizer>,
    parser: ReplyParser,
    stop: StopStrings,
    parallel_calls: bool,
    end_tokens: Vec<u32>,
    reply: Reply,
}

impl ReplyDecoder {
    /// Makes the decoder for the plain continuation of `prompt`, in which `<think>` means nothing. Without a tokenizer
    /// the reply has only ids.
    pub fn for_continuation(tokenizer: Option<&Tokenizer>, prompt: &[u32], settings: &Settings) -> Result<Self> {
        if tokenizer.is_none() && !settings.stop.is_empty() {
            return Err(Error::request("stop strings need a tokenizer, and the checkpoint has none"));
        }
        Ok(Self {
            detokenizer: tokenizer.map(|tokenizer| Detokenizer::after(tokenizer, prompt)).transpose()?,
            parser: ReplyParser::plain(),
            stop: StopStrings::new(&settings.stop)?,
            parallel_calls: true,
            end_tokens: settings.end_tokens.clone(),
            reply: Reply::default(),
        })
    }

    /// Makes the decoder read the assistant's turn with `parser`. Without `parallel_calls`, the first call ends it.
    pub(in crate::chat) fn with_parser(self, parser: ReplyParser, parallel_calls: bool) -> Self {
        Self { parser, parallel_calls, ..self }
    }

    /// Takes the id of an [`Event::Token`](crate::Event::Token).
    ///
    /// If it completes a stop string or the only call allowed, the decoder is done: cancel the request. Later tokens
    /// are ignored.
    pub fn push(&mut self, id: u32) -> Result<Vec<ReplyEvent>> {
        if self.is_done() {
            return Ok(Vec::new());
        }
        self.reply.ids.push(id);
        let Some(detokenizer) = &mut self.detokenizer else { return Ok(Vec::new()) };
        if self.end_tokens.contains(&id) {
            return Ok(Vec::new());
        }
        match detokenizer.tokenizer().special_text(id) {
            // A stop string that spells a special token asks for one more end token.
            Some(token) if self.stop.includes(token) => {
                self.reply.stop_string = Some(token.into());
                self.finish(FinishReason::Stop)
            }
            Some(token) if !self.parser.wants_special_token(token) => Ok(Vec::new()),
            _ => {
                let text = detokenizer.push(id)?;
                Ok(self.push_text(&text, None))
            }
        }
    }

    /// Takes the reason of an [`Event::Finished`](crate::Event::Finished), and gives out what was held back.
    pub fn finish(&mut self, reason: FinishReason) -> Result<Vec<ReplyEvent>> {
        let text = self.detokenizer.as_mut().map(Detokenizer::finish).unwrap_or_default();
        Ok(self.push_text(&text, Some(reason)))
    }

    /// Whether [`ReplyEvent::Done`] has been given.
    pub fn is_done(&self) -> bool {
        self.reply.finish_reason.is_some()
    }

    /// The reply so far.
    pub fn reply(&self) -> &Reply {
        &self.reply
    }

    /// Takes decoded text. `ending` is set with the last text.
    pub(super) fn push_text(&mut self, text: &str, ending: Option<FinishReason>) -> Vec<ReplyEvent> {
        let mut events = Vec::new();
        if self.is_done() {
            return events;
        }
        let was_in_answer = self.parser.is_in_answer();
        let mut has_stopped = false;
        for part in self.parser.push(text, ending) {
            match part {
                _ if has_stopped => break,
                Part::Reasoning(text) if text.is_empty() => {}
                Part::Reasoning(text) => {
                    self.reply.reasoning.push_str(&text);
                    events.push(ReplyEvent::Reasoning(text));
                    if !was_in_answer {
                        self.reply.reasoning_tokens = self.reply.ids.len();
                    }
                }
                Part::ReasoningEnd(tag) if self.stop.includes(tag) => {
                    self.reply.stop_string = Some(tag.into());
                    has_stopped = true;
                }
                Part::ReasoningEnd(_) => {}
                Part::Answer(piece) => has_stopped = self.add_piece(piece, &mut events),
            }
        }
        if ending.is_some() {
            has_stopped = has_stopped || self.add_text("", true, &mut events);
        }
        self.reply.finish_reason = if has_stopped { Some(FinishReason::Stop) } else { ending };
        events.extend(self.reply.finish_reason.map(ReplyEvent::Done));
        events
    }

    /// Adds a piece of the answer to the reply, and says whether the reply stops there.
    fn add_piece(&mut self, piece: Piece, events: &mut Vec<ReplyEvent>) -> bool {
        match piece {
            Piece::Text(text) => return self.add_text(&text, false, events),
            // The only call allowed was malformed, and a second one starts.
            Piece::Call(_) if !self.parallel_calls && !self.reply.tool_calls.is_empty() => return true,
            Piece::Call(name) => {
                // No stop string reaches across a call.
                self.add_text("", true, events);
                let call = ToolCall { name: name.clone(), arguments: String::new(), is_complete: false };
                self.reply.tool_calls.push(call);
                events.push(ReplyEvent::Call(name));
            }
            Piece::Arguments(json) => {
                if let Some(call) = self.reply.tool_calls.last_mut() {
                    call.arguments.push_str(&json);
                }
                events.push(ReplyEvent::Arguments(json));
            }
            Piece::CallEnd { is_closed } => {
                if let Some(call) = self.reply.tool_calls.last_mut() {
                    call.is_complete = is_closed && call.arguments.parse::<Value>().is_ok_and(|json| json.is_object());
                }
                return is_closed && !self.parallel_calls;
            }
        }
        false
    }

    /// Adds plain text to the reply up to a stop string, and says whether there was one.
    fn add_text(&mut self, text: &str, is_last: bool, events: &mut Vec<ReplyEvent>) -> bool {
        let (text, stop_string) = self.stop.push(text, is_last);
        if !text.is_empty() {
            self.reply.text.push_str(&text);
            events.push(ReplyEvent::Text(text));
        }
        if stop_string.is_none() {
            return false;
        }
        self.reply.stop_string = stop_string;
        true
    }
}
