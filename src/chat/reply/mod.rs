//! From generated tokens to events: ids become characters, a stop string ends them, and tags sort them.

mod characters;
mod reasoning;
mod stop;

use characters::Characters;
use reasoning::ReasoningSplitter;
pub use reasoning::{CLOSE as THINK_CLOSE, OPEN as THINK_OPEN, Thinking};
use serde_json::Value;
use stop::StopStrings;

use super::calls::{CallFormat, CallParser, Piece, Tool};
use super::{Message, Role, Settings, Tokenizer};
use crate::{Error, FinishReason, Result};

/// A piece of a reply. The pieces of one kind add up to that field of the [`Reply`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyEvent {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// A tool call begins, with the function's name.
    Call(String),
    /// More of the latest call's arguments.
    Arguments(String),
    /// The last event.
    Done(FinishReason),
}

/// All that a decoder has given out.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The answer, without special tokens or the stop string.
    pub text: String,
    /// What stood between `<think>` and `</think>`, trimmed.
    pub reasoning: String,
    /// In the order in which they were written.
    pub tool_calls: Vec<ToolCall>,
    /// The stop string that ended it.
    pub stop_string: Option<String>,
    /// The generated tokens, with the end token if there was one.
    pub ids: Vec<u32>,
    /// How many of them came up to the end of the reasoning.
    pub reasoning_tokens: usize,
    /// Why it ended, once it has.
    pub finish_reason: Option<FinishReason>,
}

/// A function that the model wants called.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// A JSON object, typed by the tool's schema. It is unfinished if the reply was cut short.
    pub arguments: String,
    /// Whether the model closed the call and `arguments` is a valid JSON object. Run no call for which this is false.
    pub is_complete: bool,
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        let reasoning = Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty());
        let mut message = Self { reasoning, ..Self::new(Role::Assistant, reply.text) };
        for (index, ToolCall { name, arguments, .. }) in reply.tool_calls.iter().enumerate() {
            message.add_call(&format!("call_{index}"), name, arguments.parse().unwrap_or(Value::Null));
        }
        message
    }
}

/// Turns the tokens of one request into events. It holds back part of a character, a tag or a stop string until the
/// next tokens settle it, so nothing that it gives out is ever taken back.
#[derive(Clone, Debug)]
pub struct ReplyDecoder {
    characters: Option<Characters>,
    stop: StopStrings,
    splitter: ReasoningSplitter,
    /// If there are tools.
    calls: Option<CallParser>,
    parallel_calls: bool,
    end_tokens: Vec<u32>,
    reply: Reply,
}

impl ReplyDecoder {
    /// For the plain continuation of `prompt`, in which `<think>` means nothing. Without a tokenizer the reply has
    /// only ids.
    pub fn for_continuation(tokenizer: Option<&Tokenizer>, prompt: &[u32], settings: &Settings) -> Result<Self> {
        if tokenizer.is_none() && !settings.stop.is_empty() {
            return Err(Error::request("stop strings need a tokenizer, and the checkpoint has none"));
        }
        let characters = tokenizer.map(|tokenizer| Characters::after(tokenizer, prompt)).transpose()?;
        Self::new(characters, ReasoningSplitter::off(), settings)
    }

    /// For the assistant's turn.
    pub(super) fn for_turn(
        tokenizer: &Tokenizer,
        thinking: Thinking,
        (format, tools): (CallFormat, &[Tool]),
        settings: &Settings,
    ) -> Result<Self> {
        let calls = (!tools.is_empty()).then(|| CallParser::new(format, tools.into()));
        let splitter = ReasoningSplitter::new(thinking, calls.as_ref().and(format.ends_reasoning()));
        Ok(Self { calls, ..Self::new(Some(Characters::after(tokenizer, &[])?), splitter, settings)? })
    }

    fn new(characters: Option<Characters>, splitter: ReasoningSplitter, settings: &Settings) -> Result<Self> {
        Ok(Self {
            characters,
            stop: StopStrings::new(&settings.stop)?,
            splitter,
            calls: None,
            parallel_calls: settings.parallel_calls,
            end_tokens: settings.end_tokens.clone(),
            reply: Reply::default(),
        })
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
        let Some(characters) = &mut self.characters else { return Ok(Vec::new()) };
        // Special tokens are not text, but a later stage must see those that it looks for.
        let is_wanted = |token| is_tag(token) || self.stop.includes(token);
        if self.end_tokens.contains(&id) || !characters.tokenizer().special_text(id).is_none_or(is_wanted) {
            return Ok(Vec::new());
        }
        let text = characters.push(id)?;
        Ok(self.advance(&text, None))
    }

    /// Takes the reason of an [`Event::Finished`](crate::Event::Finished), and gives out what was held back.
    pub fn finish(&mut self, reason: FinishReason) -> Result<Vec<ReplyEvent>> {
        if self.is_done() {
            return Ok(Vec::new());
        }
        let text = self.characters.as_ref().map(Characters::held_text).transpose()?.unwrap_or_default();
        Ok(self.advance(&text, Some(reason)))
    }

    /// Whether [`ReplyEvent::Done`] has been given.
    pub fn is_done(&self) -> bool {
        self.reply.finish_reason.is_some()
    }

    /// The reply so far.
    pub fn reply(&self) -> &Reply {
        &self.reply
    }

    fn advance(&mut self, text: &str, ending: Option<FinishReason>) -> Vec<ReplyEvent> {
        let (text, stop_string) = self.stop.push(text, ending.is_some());
        let mut ending = if stop_string.is_some() { Some(FinishReason::Stop) } else { ending };
        let (reasoning, answer) = self.splitter.push(&text, ending.is_some());
        let pieces = match &mut self.calls {
            Some(parser) => parser.push(&answer, ending.is_some()),
            None => Vec::from_iter((!answer.is_empty()).then_some(Piece::Text(answer))),
        };
        let mut events = Vec::from_iter((!reasoning.is_empty()).then_some(ReplyEvent::Reasoning(reasoning)));
        let mut closed_calls = Vec::new();
        let mut calls = self.reply.tool_calls.len();
        for piece in pieces {
            match piece {
                Piece::Call(_) => calls += 1,
                Piece::CallEnd => closed_calls.push(calls - 1),
                _ => {}
            }
            events.push(match piece {
                Piece::Text(text) => ReplyEvent::Text(text),
                Piece::Call(name) => ReplyEvent::Call(name),
                Piece::Arguments(json) => ReplyEvent::Arguments(json),
                Piece::CallEnd if self.parallel_calls => continue,
                Piece::CallEnd => {
                    ending = Some(FinishReason::Stop);
                    break;
                }
            });
        }
        events.extend(ending.map(ReplyEvent::Done));
        events.iter().for_each(|event| self.reply.add(event));
        for index in closed_calls {
            let call = &mut self.reply.tool_calls[index];
            call.is_complete = call.arguments.parse::<Value>().is_ok_and(|arguments| arguments.is_object());
        }
        self.reply.stop_string = stop_string;
        events
    }
}

impl Reply {
    fn add(&mut self, event: &ReplyEvent) {
        match event {
            ReplyEvent::Reasoning(text) => {
                self.reasoning += text;
                self.reasoning_tokens = self.ids.len();
            }
            ReplyEvent::Text(text) => self.text += text,
            ReplyEvent::Call(name) => {
                self.tool_calls.push(ToolCall { name: name.clone(), arguments: String::new(), is_complete: false })
            }
            ReplyEvent::Arguments(json) => {
                if let Some(call) = self.tool_calls.last_mut() {
                    call.arguments += json;
                }
            }
            ReplyEvent::Done(reason) => self.finish_reason = Some(*reason),
        }
    }
}

/// Whether a special token is text all the same.
pub fn is_tag(token: &str) -> bool {
    [THINK_OPEN, THINK_CLOSE].contains(&token) || CallFormat::is_tag(token)
}

/// Where the longest ending of `text` starts that more text could turn into `marker`; `text.len()` if there is none.
pub fn start_of_unfinished(marker: &str, text: &str) -> usize {
    let earliest = text.len().saturating_sub(marker.len());
    (earliest..text.len())
        .find(|&start| text.get(start..).is_some_and(|ending| marker.starts_with(ending)))
        .unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::super::testing::tokenizer;
    use super::*;
    use crate::Sampling;

    fn settings(stop: &[&str]) -> Settings {
        let stop = stop.iter().map(|&text| text.into()).collect();
        Settings { stop, ..Settings::new(Sampling::default(), vec![257]) }
    }

    fn events(mut decoder: ReplyDecoder, generated: &str) -> Vec<ReplyEvent> {
        let ids = tokenizer().encode(generated).unwrap();
        let mut events: Vec<_> = ids.into_iter().flat_map(|id| decoder.push(id).unwrap()).collect();
        events.extend(decoder.finish(FinishReason::Length).unwrap());
        events
    }

    fn turn(stop: &[&str]) -> ReplyDecoder {
        ReplyDecoder::for_turn(&tokenizer(), Thinking::Possible, (CallFormat::HERMES, &[]), &settings(stop)).unwrap()
    }

    fn text(text: &str) -> ReplyEvent {
        ReplyEvent::Text(text.into())
    }

    #[test]
    fn special_tokens_are_dropped_but_for_the_think_tags() {
        let expected = [ReplyEvent::Reasoning("歪".into()), text("a"), ReplyEvent::Done(FinishReason::Length)];
        assert_eq!(events(turn(&[]), "<think>歪</think><s>a</s>"), expected);
    }

    #[test]
    fn nothing_of_a_stop_string_or_after_it_comes_out() {
        let expected = [text("a"), ReplyEvent::Done(FinishReason::Stop)];
        assert_eq!(events(turn(&["b歪"]), "ab歪c"), expected);
        assert_eq!(events(turn(&["<s>"]), "a<s>c"), expected);
        assert_eq!(events(turn(&["bc"]), "ab"), [text("a"), text("b"), ReplyEvent::Done(FinishReason::Length)]);
    }

    #[test]
    fn a_continuation_keeps_the_think_tags() {
        let decoder = ReplyDecoder::for_continuation(Some(&tokenizer()), &[97], &settings(&[])).unwrap();
        assert_eq!(events(decoder, "<think>a"), [text("<think>"), text("a"), ReplyEvent::Done(FinishReason::Length)]);
    }
}
