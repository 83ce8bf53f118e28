//! The engine on the device. Most tests run every folder of `tests/fixtures`, so a new family joins by adding its own.

mod batching;
mod costs;
mod fixture;
mod generation;
mod quantised;
mod reference;
mod refusals;
mod rings;
mod shader_variants;
mod windows;
