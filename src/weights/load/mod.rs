//! Matches a manifest with a checkpoint, and streams the weights to the GPU.

mod activation_order;
mod columns;
mod finder;
pub mod layout;
pub mod partition;
pub mod random_init;
#[cfg(all(feature = "web", target_arch = "wasm32"))]
mod read_through;
pub mod reader;
pub mod segments;
pub mod stored;
pub mod tied_head;
pub mod upload;
