//! Anthropic's `/v1/messages`.

mod request;
mod response;

pub use request::MessagesRequest;
pub use response::{MessageResponder, TokenCount};
