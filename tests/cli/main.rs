//! The programs, run as users run them. The SmolLM2 models are downloaded if the hub's cache lacks them.

mod bad_input;
mod bench;
mod gguf;
mod output;
mod quantize;
mod reports;
mod run;
mod smollm2;
mod support;
