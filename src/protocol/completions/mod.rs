//! OpenAI's `/v1/completions`, which continues raw prompts.

mod request;
mod response;

pub use request::CompletionRequest;
pub use response::CompletionResponder;
