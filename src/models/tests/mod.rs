//! Tests of how checkpoints are read. None of them needs a GPU.

mod checkpoints;
mod configs;
mod lora;
mod qwen3_5;
mod rope;
