//! The safetensors and GGUF containers: which tensors a checkpoint has, and where their bytes lie.

#[cfg(feature = "mpi")]
pub mod fingerprint;
pub mod gguf;
pub mod index;
pub mod integers;
pub mod tensor_type;
pub mod view;
