//! OpenAI's `/v1/chat/completions`.

mod request;
mod response;

pub use request::ChatRequest;
pub use response::ChatResponder;

#[cfg(all(feature = "web", target_arch = "wasm32"))]
pub use super::choices::DONE;
#[cfg(feature = "http")]
pub(super) use response::TokenList;
