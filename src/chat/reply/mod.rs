//! From generated tokens to events: ids become characters, a stop string ends them, and tags sort them.

mod characters;
mod reasoning;
mod stop;

use characters::Characters;
use reasoning::ReasoningSplitter;
use stop::StopStrings;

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
    /// The generated tokens, with the end token if there was one.
    pub ids: Vec<u32>,
    /// Why it ended, once it has.
    pub finish_reason: Option<FinishReason>,
}

impl From<Reply> for Message {
    fn from(reply: Reply) -> Self {
        let reasoning = Some(reply.reasoning).filter(|reasoning| !reasoning.is_empty());
        Self { reasoning, ..Self::new(Role::Assistant, reply.text) }
    }
}

/// Turns the tokens of one request into events. It holds back part of a character, a tag or a stop string until the
/// next tokens settle it, so nothing that it gives out is ever taken back.
#[derive(Debug)]
pub struct ReplyDecoder {
    characters: Option<Characters>,
    stop: StopStrings,
    splitter: ReasoningSplitter,
    end_tokens: Vec<u32>,
    reply: Reply,
}

impl ReplyDecoder {
    /// For the plain continuation of `prompt`, in which `<think>` means nothing. Without a tokenizer the reply has
    /// only ids.
    pub fn for_continuation(tokenizer: Option<&Tokenizer>, prompt: &[u32], settings: &Settings) -> Result<Self> {
        if tokenizer.is_none() && !settings.stop.is_empty() {
            return Err(Error::Request("stop strings need a tokenizer, and the checkpoint has none".into()));
        }
        let characters = tokenizer.map(|tokenizer| Characters::after(tokenizer, prompt)).transpose()?;
        Self::new(characters, ReasoningSplitter::off(), settings)
    }

    /// For the assistant's turn after the rendered `prompt`.
    pub(super) fn for_turn(tokenizer: &Tokenizer, prompt: &str, settings: &Settings) -> Result<Self> {
        Self::new(Some(Characters::after(tokenizer, &[])?), ReasoningSplitter::after(prompt), settings)
    }

    fn new(characters: Option<Characters>, splitter: ReasoningSplitter, settings: &Settings) -> Result<Self> {
        let stop = StopStrings::new(&settings.stop)?;
        Ok(Self { characters, stop, splitter, end_tokens: settings.end_tokens.clone(), reply: Reply::default() })
    }

    /// Takes the id of an [`Event::Token`](crate::Event::Token).
    ///
    /// If it completes a stop string, the decoder is done: cancel the request. Later tokens are ignored.
    pub fn push(&mut self, id: u32) -> Result<Vec<ReplyEvent>> {
        if self.is_done() {
            return Ok(Vec::new());
        }
        self.reply.ids.push(id);
        let Some(characters) = &mut self.characters else { return Ok(Vec::new()) };
        // Special tokens are not text, but a later stage must see those that it looks for.
        let is_wanted = |token| reasoning::TAGS.contains(&token) || self.stop.includes(token);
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
        let (text, stopped) = self.stop.push(text, ending.is_some());
        let ending = if stopped { Some(FinishReason::Stop) } else { ending };
        let (reasoning, answer) = self.splitter.push(&text, ending.is_some());
        self.reply.reasoning += &reasoning;
        self.reply.text += &answer;
        self.reply.finish_reason = ending;

        let reasoning = (!reasoning.is_empty()).then_some(ReplyEvent::Reasoning(reasoning));
        let answer = (!answer.is_empty()).then_some(ReplyEvent::Text(answer));
        [reasoning, answer, ending.map(ReplyEvent::Done)].into_iter().flatten().collect()
    }
}

/// Where the longest ending of `text` starts that more text could turn into `marker`; `text.len()` if there is none.
fn start_of_unfinished(marker: &str, text: &str) -> usize {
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
        Settings { sampling: Sampling::default(), max_tokens: None, end_tokens: vec![257], stop }
    }

    fn events(mut decoder: ReplyDecoder, generated: &str) -> Vec<ReplyEvent> {
        let ids = tokenizer().encode(generated).unwrap();
        let mut events: Vec<_> = ids.into_iter().flat_map(|id| decoder.push(id).unwrap()).collect();
        events.extend(decoder.finish(FinishReason::Length).unwrap());
        events
    }

    fn turn(stop: &[&str]) -> ReplyDecoder {
        ReplyDecoder::for_turn(&tokenizer(), "", &settings(stop)).unwrap()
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
