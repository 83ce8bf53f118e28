//! Generates one reply on an engine that runs nothing else.

use super::{Reply, ReplyDecoder, ReplyEvent};
use crate::{Engine, Error, Event, Request, RequestId, Result};

/// Steps an engine for a single reply. Dropping it cancels the reply; the engine keeps its cache for the next turn.
pub struct ReplyStream<'a> {
    engine: &'a mut Engine,
    id: RequestId,
    decoder: ReplyDecoder,
    cached_tokens: Option<usize>,
    /// Whether the engine is through with the request, because it finished or was cancelled.
    has_ended: bool,
}

impl<'a> ReplyStream<'a> {
    /// Submits `request`. The events of any other request on `engine` are dropped while the stream runs.
    pub fn start(engine: &'a mut Engine, request: Request, decoder: ReplyDecoder) -> Result<Self> {
        let id = engine.submit(request)?;
        Ok(Self { engine, id, decoder, cached_tokens: None, has_ended: false })
    }

    /// Waits for one step of the engine and gives its events, which may be none. It gives `None` after the end.
    pub async fn next_events(&mut self) -> Result<Option<Vec<ReplyEvent>>> {
        if self.has_ended {
            return Ok(None);
        }
        let engine_events = self.engine.next_events().await?;
        if engine_events.is_empty() && self.engine.is_idle() {
            return Err(Error::Device("the engine stopped before the reply was done".into()));
        }
        let mut events = Vec::new();
        for (_, event) in engine_events.into_iter().filter(|(id, _)| *id == self.id) {
            match event {
                Event::Token { id, .. } => events.extend(self.decoder.push(id)?),
                Event::Finished { reason, cached_tokens } => {
                    self.has_ended = true;
                    self.cached_tokens = Some(cached_tokens);
                    events.extend(self.decoder.finish(reason)?);
                }
                Event::Failed { message } => {
                    self.has_ended = true;
                    return Err(Error::request(message));
                }
                Event::Logits { .. } | Event::PromptLogprobs { .. } => {}
            }
        }
        if self.decoder.is_done() {
            self.cancel();
        }
        Ok(Some(events))
    }

    /// The reply so far.
    pub fn reply(&self) -> &Reply {
        self.decoder.reply()
    }

    /// How many of the prompt's tokens were still in the cache. This is known once the reply is done.
    pub fn cached_tokens(&self) -> Option<usize> {
        self.cached_tokens
    }

    fn cancel(&mut self) {
        if !self.has_ended {
            self.has_ended = true;
            self.cached_tokens = self.engine.cancel(self.id);
        }
    }
}

impl Drop for ReplyStream<'_> {
    fn drop(&mut self) {
        self.cancel();
    }
}
