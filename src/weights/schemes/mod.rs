//! The ways in which weights are stored: plain floats, q8 and q4, GGUF's blocks, and the quantised safetensors releases.

pub mod bit_fields;
pub mod block_fp8;
pub mod claims;
pub mod column_groups;
pub mod float;
pub mod fp8;
pub mod fp8_fp4;
pub mod ggml;
pub mod grouped;
pub mod integers;
pub mod methods;
pub mod mix;
pub mod modelopt;
pub mod mxfp4;
pub mod nvfp4;
pub mod quant;
pub mod quantiser;
mod scale_search;
pub mod scheme;
