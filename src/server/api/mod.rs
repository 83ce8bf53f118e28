//! The four APIs. Each reads its own request into jobs, and writes their updates as its own response.

mod blocks;
mod chat;
mod choices;
mod completions;
mod messages;
mod reader;
mod responses;

use axum::response::sse::Event;
pub use chat::ChatCompletion;
pub use completions::Completion;
pub use messages::AnthropicMessage;
pub use reader::{Order, Reader};
pub use responses::ResponseObject;
use serde_json::Value;

use super::ApiError;
use super::worker::Update;
use crate::chat::Reply;
use crate::{FinishReason, Result, Sampling};

/// A response in the making. It sees every update, streamed or not, so both forms say the same.
pub trait Api: Sized + Send + 'static {
    fn read(reader: &mut Reader) -> Result<Self>;

    /// The events that open a stream. Only the prompt's length is known.
    fn begin(&mut self, usage: Usage) -> Vec<Event>;

    fn update(&mut self, choice: usize, update: Update) -> Vec<Event>;

    fn end(&mut self, usage: Usage) -> Vec<Event>;

    /// The events that end a stream in place of `end`'s.
    fn fail(&mut self, error: &ApiError) -> Vec<Event>;

    fn whole(&mut self, usage: Usage) -> Value;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
}

/// Why a reply ended, as clients tell it apart.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    Stop,
    Length,
    Calls,
}

impl Ending {
    fn of(reply: &Reply) -> Self {
        match reply.finish_reason {
            Some(FinishReason::Length) => Self::Length,
            _ if reply.tool_calls.is_empty() => Self::Stop,
            _ => Self::Calls,
        }
    }
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}{:08x}", Sampling::random_seed(), Sampling::random_seed() as u32)
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// An event that is named after its `type`.
fn typed_event(data: &Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}
