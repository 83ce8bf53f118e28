//! Tests of how checkpoints are read. None of them needs a GPU.

mod checkpoints;
mod configs;
mod gemma4;
mod gpt_oss;
mod lora;
mod mistral;
mod qwen3_5;
mod qwen3_moe;
mod rope;
