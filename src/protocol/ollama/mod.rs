//! Ollama's API, under `/api`.
//!
//! Its requests are translated into the parameters that the other APIs have, so all share one set of checks. A stream
//! has one JSON object on each line.

mod embed;
mod keep_alive;
mod messages;
mod models;
mod options;
mod request;
mod response;
#[cfg(test)]
mod tests;

pub use embed::EmbedRequest;
pub use keep_alive::KeepAlive;
pub use models::{Details, ListedModel, ModelList, ShownModel, Version};
pub use request::{OllamaPrompt, OllamaRequest, Preamble, Route};
pub use response::{OllamaResponder, load_response};
