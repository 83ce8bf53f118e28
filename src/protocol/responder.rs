//! What every API's response is made from, and how it is sent.

use serde::Serialize;

use crate::chat::{Reply, ReplyEvent};
use crate::{FinishReason, Logprobs, Sampling};

/// The progress of one reply.
pub enum Update {
    /// The log-probabilities of one token of the prompt. They come for each but the first, if they were asked for.
    #[cfg(feature = "http")]
    Prompt(Logprobs),
    /// A generated token, and the part of the reply that it settles.
    Token { id: u32, logprobs: Option<Logprobs>, events: Vec<ReplyEvent> },
    /// The last update, with the events that had been held back.
    Done { events: Vec<ReplyEvent>, reply: Reply, cached_tokens: usize },
}

/// The token counts of a request so far, over all of its replies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// How many of the prompt's tokens were in the prefix cache. This is known once a reply is done.
    pub cached_tokens: Option<usize>,
    pub generated_tokens: usize,
}

impl Usage {
    /// Counts an update. A prompt counts once, so `is_first_reply` says whether this is the first of its `n` replies.
    pub fn count(&mut self, update: &Update, is_first_reply: bool) {
        match update {
            Update::Token { .. } => self.generated_tokens += 1,
            Update::Done { cached_tokens, .. } if is_first_reply => {
                *self.cached_tokens.get_or_insert(0) += cached_tokens
            }
            _ => {}
        }
    }
}

/// A server-sent event.
#[derive(Debug)]
pub struct SseEvent {
    #[cfg_attr(not(feature = "http"), expect(dead_code, reason = "chat completions do not name their events"))]
    pub name: Option<String>,
    pub data: String,
}

impl SseEvent {
    pub(super) fn unnamed(data: &impl Serialize) -> Self {
        Self { name: None, data: to_json(data) }
    }
}

/// Builds one API's response. It sees every update, streamed or not, so that both forms say the same.
pub trait Responder: Send {
    /// The events that open a stream.
    fn begin(&mut self, usage: Usage) -> Vec<SseEvent>;

    /// Takes an update of the reply at `index`, which `usage` has counted, and returns the stream's events for it.
    fn update(&mut self, index: usize, update: Update, usage: Usage) -> Vec<SseEvent>;

    /// The events that close a stream, once every reply is done.
    fn end(&mut self, usage: Usage) -> Vec<SseEvent>;

    /// The events that close a stream after a failure.
    #[cfg(feature = "http")]
    fn fail(&mut self, error: &super::ApiError) -> Vec<SseEvent>;

    /// The JSON body of a response that is not streamed, once every reply is done.
    fn whole(&mut self, usage: Usage) -> String;
}

/// Why a reply ended, as clients tell it apart.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Stop,
    /// The reply was cut short. That includes a call which the model left unfinished, since no client should run it.
    Length,
    ToolCalls,
}

impl Ending {
    pub fn of(reply: &Reply) -> Self {
        if reply.finish_reason == Some(FinishReason::Length) || reply.tool_calls.iter().any(|call| !call.is_complete) {
            Self::Length
        } else if reply.tool_calls.is_empty() {
            Self::Stop
        } else {
            Self::ToolCalls
        }
    }
}

pub fn to_json(body: &impl Serialize) -> String {
    serde_json::to_string(body).expect("a response has only string keys")
}

/// An id of 96 random bits after `prefix`.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:08x}", Sampling::random_seed(), Sampling::random_seed() as u32)
}

pub fn unix_seconds() -> i64 {
    jiff::Timestamp::now().as_second()
}
