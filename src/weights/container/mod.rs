//! The safetensors and GGUF containers: which tensors a checkpoint has, and where their bytes lie.

mod expert_views;
#[cfg(feature = "mpi")]
pub mod fingerprint;
pub mod gguf;
pub mod index;
pub mod integers;
pub mod tensor_type;
pub mod view;
