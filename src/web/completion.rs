//! The replies to one chat request, from the engine's events to the bodies of the response.

use serde::Serialize;
use wasm_bindgen::prelude::*;

use crate::chat::ReplyDecoder;
use crate::chat::fitting::Fitted;
use crate::protocol::chat_completions::{ChatResponder, DONE};
use crate::protocol::{Generation, Responder, SseEvent, Update, Usage};
use crate::{Engine, Error, Event, Request, RequestId, Result};

/// The largest `n`, which is OpenAI's too.
const MAX_REPLIES: usize = 128;

#[wasm_bindgen]
pub struct Completion {
    request: Request,
    /// There is one for each reply.
    decoders: Vec<ReplyDecoder>,
    /// Once it has started, these are the engine's requests for the replies.
    ids: Vec<RequestId>,
    responder: ChatResponder,
    usage: Usage,
    is_streamed: bool,
    dropped_messages: usize,
}

/// The `Step` of `bindings.d.ts`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Step {
    pub bodies: Vec<String>,
    dropped_messages: usize,
    pub is_last: bool,
}

impl Completion {
    pub fn new(fitted: Fitted, generation: &Generation, responder: impl FnOnce() -> ChatResponder) -> Result<Self> {
        let Fitted { mut request, decoder, dropped: dropped_messages } = fitted;
        if !(1..=MAX_REPLIES).contains(&generation.replies_per_prompt) {
            return Err(Error::invalid_param("n", format!("must be from 1 to {MAX_REPLIES}")));
        }
        generation.apply_to(&mut request, 0);
        Ok(Self {
            usage: Usage { prompt_tokens: request.ids().len(), ..Usage::default() },
            request,
            decoders: vec![decoder; generation.replies_per_prompt],
            ids: Vec::new(),
            responder: responder(),
            is_streamed: generation.is_streamed,
            dropped_messages,
        })
    }

    /// Submits the replies, and returns the chunks that open a stream.
    pub fn start(&mut self, engine: &mut Engine) -> Result<Step> {
        for _ in &self.decoders {
            self.ids.push(engine.submit(self.request.clone())?);
            self.request.sampling.seed = self.request.sampling.seed.wrapping_add(Generation::SEED_STEP);
        }
        let opening = if self.is_streamed { self.responder.begin(self.usage) } else { Vec::new() };
        Ok(self.step(opening))
    }

    pub fn cancel(&self, engine: &mut Engine) {
        for id in &self.ids {
            engine.cancel(*id);
        }
    }

    /// Takes its own of the events of one step of `engine`.
    pub fn advance(&mut self, engine: &mut Engine, events: &[(RequestId, Event)]) -> Result<Step> {
        let mut chunks = Vec::new();
        for (id, event) in events {
            let Some(index) = self.ids.iter().position(|own| own == id) else { continue };
            // The end of the request may be among the same events, and the engine has forgotten it by then.
            let finished = events.iter().find_map(|(owner, event)| match event {
                Event::Finished { cached_tokens, .. } if owner == id => Some(*cached_tokens),
                _ => None,
            });
            let cancel = || engine.cancel(*id).or(finished).unwrap_or(0);
            for update in updates(&mut self.decoders[index], event, cancel)? {
                self.usage.count(&update, index == 0);
                chunks.extend(self.responder.update(index, update, self.usage));
            }
        }
        Ok(self.step(chunks))
    }

    fn step(&mut self, mut chunks: Vec<SseEvent>) -> Step {
        let is_last = self.decoders.iter().all(ReplyDecoder::is_done);
        if is_last && self.is_streamed {
            chunks.extend(self.responder.end(self.usage));
        }
        let mut bodies: Vec<String> = chunks.into_iter().map(|chunk| chunk.data).filter(|data| data != DONE).collect();
        if is_last && !self.is_streamed {
            bodies.push(self.responder.whole(self.usage));
        }
        Step { bodies, dropped_messages: self.dropped_messages, is_last }
    }
}

/// Decodes one event of a reply. If that ends the reply before the engine does, as a stop string can, it calls `cancel`,
/// which returns how many of the prompt's tokens were cached.
fn updates(decoder: &mut ReplyDecoder, event: &Event, cancel: impl FnOnce() -> usize) -> Result<Vec<Update>> {
    match event {
        _ if decoder.is_done() => Ok(Vec::new()),
        Event::Token { id, logprobs } => {
            let mut updates = vec![Update::Token { id: *id, logprobs: logprobs.clone(), events: decoder.push(*id)? }];
            if decoder.is_done() {
                updates.push(Update::Done {
                    events: Vec::new(),
                    reply: decoder.reply().clone(),
                    cached_tokens: cancel(),
                });
            }
            Ok(updates)
        }
        &Event::Finished { reason, cached_tokens } => {
            let events = decoder.finish(reason)?;
            Ok(vec![Update::Done { events, reply: decoder.reply().clone(), cached_tokens }])
        }
        Event::Failed { message } => Err(Error::request(message.clone())),
        _ => Ok(Vec::new()),
    }
}
