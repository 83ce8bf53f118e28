//! The bodies of OpenAI's, Anthropic's and Ollama's APIs as serde types, and their translation to and from [`crate::chat`].
//!
//! Each API has a folder. Its `request.rs` reads a body into a conversation or prompts, and a `Generation` that says how
//! to sample. Its `response.rs` has a `Responder`, which turns the engine's updates into a response, streamed or whole.
//! Nothing here knows about an HTTP library or runs the engine, so the browser uses the same chat completions.
//!
//! A parameter is obeyed or refused, never dropped: `unknown_keys.rs` lists the few that cannot change an answer.

mod content;
mod conversation;
mod json;
mod reasoning;
#[cfg(all(test, feature = "http"))]
mod tests;

#[cfg(any(feature = "http", feature = "web"))]
pub mod chat_completions;
#[cfg(any(feature = "http", feature = "web"))]
mod choices;
#[cfg(any(feature = "http", feature = "web"))]
pub mod embeddings;
#[cfg(any(feature = "http", feature = "web"))]
mod generation;
#[cfg(any(feature = "http", feature = "web"))]
mod output_constraints;
#[cfg(any(feature = "http", feature = "web"))]
mod raw_prompt;
#[cfg(any(feature = "http", feature = "web"))]
pub mod rerank;
#[cfg(any(feature = "http", feature = "web"))]
mod responder;
#[cfg(any(feature = "http", feature = "web"))]
mod unknown_keys;

#[cfg(feature = "http")]
mod blocks;
#[cfg(feature = "http")]
pub mod completions;
#[cfg(feature = "http")]
mod error;
#[cfg(feature = "http")]
pub mod messages;
#[cfg(feature = "http")]
pub mod models;
#[cfg(feature = "http")]
pub mod ollama;
#[cfg(feature = "http")]
pub mod responses;

#[cfg(feature = "http")]
pub use choices::TokenBytes;
#[cfg(feature = "http")]
pub use error::ApiError;
#[cfg(any(feature = "http", feature = "web"))]
pub use generation::Generation;
#[cfg(any(feature = "http", feature = "web"))]
pub use raw_prompt::RawPrompt;
#[cfg(any(feature = "http", feature = "web"))]
pub use responder::{Responder, SseEvent, Update, Usage};
