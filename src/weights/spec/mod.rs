//! What a model family says that it needs from a checkpoint.

pub mod gguf_order;
pub mod manifest;
pub mod matrix;
pub mod sharding;
pub mod slice;
