//! OpenAI's `/v1/responses`. Responses are not stored, but recent output items are, so that a request can refer to them.

mod input;
mod item_store;
mod output;
mod request;
mod response;
mod tools;

pub use item_store::ItemStore;
pub use request::ResponsesRequest;
pub use response::ResponseResponder;
