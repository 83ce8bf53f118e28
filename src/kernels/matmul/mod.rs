//! Matrix multiplication: GEMV, GEMM and LoRA.

pub(super) mod launch;
pub(super) mod lora;
pub(super) mod tiling;
