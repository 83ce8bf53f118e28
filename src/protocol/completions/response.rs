//! A completion, whole or in chunks.

use serde::{Serialize, Serializer};

use super::CompletionRequest;
use crate::Logprobs;
use crate::chat::{Reply, ReplyEvent};
use crate::protocol::choices::{Envelope, TokenBytes, token_text};
use crate::protocol::{ApiError, Responder, SseEvent, Update, Usage};

/// A whole completion and its chunks have the same `object`.
const OBJECT: &str = "text_completion";

pub struct CompletionResponder {
    envelope: Envelope,
    replies: Vec<Unsent>,
    replies_per_prompt: usize,
    /// This is `None` unless the request asks for log-probabilities.
    token_bytes: Option<TokenBytes>,
}

/// The part of one reply that has not been sent.
#[derive(Clone, Default)]
struct Unsent {
    text: String,
    generated_ids: Vec<u32>,
    /// The tokens to show log-probabilities for. An echoed prompt's come first, and the very first has none.
    scored: Vec<(u32, Option<Logprobs>)>,
    /// The position of the last token of the prompt that has been scored.
    prompt_position: usize,
    /// Where the first of `scored` starts in the whole text, in characters.
    text_offset: usize,
    /// The reply, once it is done.
    reply: Option<Reply>,
}

#[derive(Serialize)]
struct TextChoice<'a> {
    text: &'a str,
    logprobs: Option<TextLogprobs>,
}

/// Each list has an entry for each token.
#[derive(Default, Serialize)]
struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<TopLogprobs>>,
    text_offset: Vec<usize>,
}

/// The likeliest tokens with their log-probabilities, which serialise as an object with the best first.
struct TopLogprobs(Vec<(String, f32)>);

impl Serialize for TopLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

impl CompletionResponder {
    /// `model` is the name that the response gives. The replies are added with [`Self::add_prompt`].
    pub fn new(request: &CompletionRequest, model: String, token_bytes: TokenBytes) -> Self {
        Self {
            envelope: Envelope::new("cmpl-", model, request.options),
            replies: Vec::new(),
            replies_per_prompt: request.generation.replies_per_prompt,
            token_bytes: request.generation.logprobs.map(|_| token_bytes),
        }
    }

    /// Adds the replies to the next prompt. They start with this text and these tokens, which are empty without `echo`.
    pub fn add_prompt(&mut self, echoed_text: String, echoed_ids: &[u32]) {
        let mut start = Unsent { text: echoed_text, ..Unsent::default() };
        if self.token_bytes.is_some() {
            start.scored = echoed_ids.iter().map(|id| (*id, None)).collect();
        }
        self.replies.resize(self.replies.len() + self.replies_per_prompt, start);
    }

    /// Returns the log-probabilities of `unsent`, and the offset of the text that follows them.
    fn logprobs(&self, unsent: &Unsent) -> (Option<TextLogprobs>, usize) {
        let Some(token_bytes) = &self.token_bytes else { return (None, 0) };
        let mut lists = TextLogprobs::default();
        let mut offset = unsent.text_offset;
        for (id, logprobs) in &unsent.scored {
            let bytes = token_bytes(*id);
            lists.tokens.push(token_text(*id, &bytes));
            lists.token_logprobs.push(logprobs.as_ref().map(|logprobs| logprobs.chosen));
            lists.top_logprobs.push(logprobs.as_ref().map(|logprobs| {
                let mut top = logprobs.likeliest.clone();
                if top.iter().all(|(other, _)| other != id) {
                    top.push((*id, logprobs.chosen));
                }
                TopLogprobs(top.into_iter().map(|(id, logprob)| (token_text(id, &token_bytes(id)), logprob)).collect())
            }));
            lists.text_offset.push(offset);
            // Each character has exactly one byte that is no continuation byte.
            offset += bytes.iter().filter(|byte| **byte & 0xc0 != 0x80).count();
        }
        (Some(lists), offset)
    }
}

impl Responder for CompletionResponder {
    fn begin(&mut self, _: Usage) -> Vec<SseEvent> {
        Vec::new()
    }

    fn update(&mut self, index: usize, update: Update, usage: Usage) -> Vec<SseEvent> {
        let unsent = &mut self.replies[index];
        let events = match update {
            Update::Prompt(logprobs) => {
                unsent.prompt_position += 1;
                unsent.scored[unsent.prompt_position].1 = Some(logprobs);
                return Vec::new();
            }
            Update::Token { id, logprobs, events } => {
                unsent.generated_ids.push(id);
                if logprobs.is_some() {
                    unsent.scored.push((id, logprobs));
                }
                events
            }
            Update::Done { events, reply, .. } => {
                unsent.reply = Some(reply);
                events
            }
        };
        for event in events {
            if let ReplyEvent::Text(text) = event {
                unsent.text += &text;
            }
        }
        if !self.envelope.options.is_streamed {
            return Vec::new();
        }

        let unsent = std::mem::take(unsent);
        let (logprobs, next_offset) = self.logprobs(&unsent);
        self.replies[index].text_offset = next_offset;
        let content = TextChoice { text: &unsent.text, logprobs };
        let choice = self.envelope.choice(index, content, &unsent.generated_ids, unsent.reply.as_ref());
        vec![self.envelope.chunk(OBJECT, choice, usage)]
    }

    fn end(&mut self, usage: Usage) -> Vec<SseEvent> {
        self.envelope.end(OBJECT, usage)
    }

    fn fail(&mut self, error: &ApiError) -> Vec<SseEvent> {
        Envelope::fail(error)
    }

    fn whole(&mut self, usage: Usage) -> String {
        let mut choices = Vec::new();
        for (index, unsent) in self.replies.iter().enumerate() {
            let content = TextChoice { text: &unsent.text, logprobs: self.logprobs(unsent).0 };
            choices.push(self.envelope.choice(index, content, &unsent.generated_ids, unsent.reply.as_ref()));
        }
        self.envelope.whole(OBJECT, &choices, usage)
    }
}
