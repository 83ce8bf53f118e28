//! LoRA adapters in PEFT's format.
//!
//! An adapter never changes the base model's weights, because requests with different adapters, or with none, share
//! them. Whatever PEFT can express as `W + scale · B · A` on a projection is therefore supported. Whatever replaces or
//! rescales the base weights is refused by name.

mod adapter;
mod config;
mod saved_weights;
mod stacks;
mod targets;

pub use stacks::LoraAdapters;

use crate::config::Config;
use crate::weights::{Checkpoint, Manifest, TensorIndex};

pub const CONFIG_FILE: &str = "adapter_config.json";
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// The model that LoRA adapters are applied to.
#[derive(Clone, Copy)]
pub struct BaseModel<'a> {
    pub checkpoint: &'a Checkpoint,
    pub config: &'a Config,
    /// This is `None` for a checkpoint that was opened without its weights.
    pub tensors: Option<&'a TensorIndex>,
    pub manifest: &'a Manifest,
}
