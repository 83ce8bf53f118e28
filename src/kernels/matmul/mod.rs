//! Matrix multiplication of packed weights and activations: GEMV, GEMM and LoRA.
//!
//! `launch` has the operations, `selection` chooses their kernels, `gemv` and `gemm` give those their tiles, and
//! `input` brings activations into the encoding that the chosen kernel reads. `split_k` adds up partial sums.

mod activation;
mod epilogue;
mod gather_columns;
mod gemm;
mod gemv;
mod input;
mod input_squares;
mod launch;
mod lora;
mod selection;
mod split_k;

pub use activation::{MlpMatrices, mlp_activations};
pub use epilogue::Epilogue;
pub(super) use input::{Encoded, Encoding, Transform, with_int8_output};
pub use input::{Gating, MatmulInput};
pub use input_squares::InputSquares;
pub(super) use launch::head_matmul;
pub use launch::{expert_matmul, matmul, router_logits, router_matmul};
pub use lora::Lora;
pub(super) use selection::{expert_tile_tokens, preferred_encoding};
pub(super) use split_k::SplitKReduction;
