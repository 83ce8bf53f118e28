//! The ways in which weights are stored: plain floats, q8 and q4, ModelOpt's FP8 and NVFP4, and FP8 in blocks.

pub mod block_fp8;
pub mod float;
pub mod fp8_fp4;
pub mod modelopt;
pub mod quant;
pub mod quantiser;
