//! LoRA adapters in PEFT's format.

pub mod adapter;
pub mod stacks;
