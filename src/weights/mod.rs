//! From a checkpoint's files to packed weights on the GPU.

mod checkpoint;
mod config;
#[cfg(not(target_arch = "wasm32"))]
mod folder;
mod index;
mod manifest;
mod printable;
mod source;
#[cfg(test)]
mod testing;

pub use checkpoint::{Checkpoint, Progress};
pub(crate) use config::Config;
pub(crate) use index::TensorIndex;
pub(crate) use manifest::{Manifest, MatrixId, MatrixSpec, VectorId};
pub(crate) use printable::printable;
