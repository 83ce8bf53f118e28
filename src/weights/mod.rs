//! From a checkpoint's files to packed weights on the GPU.
//!
//! A family lists its tensors in a [`Manifest`]. A [`Layout`] finds them in a [`Checkpoint`] and picks their formats.
//! [`Weights::load`] then reads, converts and uploads them in pieces.

mod adapter;
mod adapter_stacks;
mod block_scales;
mod checkpoint;
#[cfg(any(test, all(feature = "web", target_arch = "wasm32")))]
mod converted;
#[cfg(any(feature = "desktop", feature = "web"))]
mod embedded;
#[cfg(not(target_arch = "wasm32"))]
mod export;
#[cfg(feature = "mpi")]
mod fingerprint;
mod float;
#[cfg(not(target_arch = "wasm32"))]
mod folder;
#[cfg(all(feature = "hub", not(target_arch = "wasm32")))]
mod hub;
mod index;
mod integers;
mod layout;
mod manifest;
mod matrix_spec;
mod minifloat;
mod modelopt;
mod noise;
#[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
mod outline;
mod quant;
mod quantiser;
mod reader;
#[cfg(not(target_arch = "wasm32"))]
mod shards;
mod share;
mod source;
mod stored;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod upload;

pub(crate) use adapter_stacks::{Adapters, BaseModel};
pub use checkpoint::{Checkpoint, Progress};
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use export::write_quantised;
#[cfg(feature = "mpi")]
pub(crate) use fingerprint::fingerprint;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub(crate) use hub::Hub;
#[cfg(all(feature = "hub", not(target_arch = "wasm32")))]
pub use hub::HubFiles;
pub(crate) use index::TensorIndex;
pub(crate) use layout::Layout;
pub(crate) use manifest::{Manifest, MatrixId, TensorId, Typical, VectorId};
pub(crate) use matrix_spec::{HeadSplit, MatrixSpec};
#[cfg(test)]
pub(crate) use noise::uniform;
pub use quant::Quant;
pub(crate) use share::Share;
#[cfg(all(feature = "web", target_arch = "wasm32"))]
pub(crate) use source::{Bytes, Pending, Source};
#[cfg(test)]
pub(crate) use testing::{DEQUANTISING, MATRIX_BINDING_BYTES, dequantise, message, quantise, seeded};
pub(crate) use upload::Weights;

#[allow(unused_imports)]
pub(crate) use crate::config::{self, Config}; // RENAME
#[allow(unused_imports)]
pub(crate) use crate::printable::{self, printable}; // RENAME
