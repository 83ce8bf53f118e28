//! From a checkpoint's files to packed weights on the GPU.
//!
//! A family lists its tensors in a [`Manifest`]. A [`Layout`] finds them in a [`Checkpoint`] and picks their formats.
//! [`Weights::load`] then reads, converts and uploads them in chunks.
//!
//! | folder | job |
//! |---|---|
//! | `source` | gives ranges of named files: a folder, the hub's cache, a browser's storage |
//! | `container` | reads the headers of safetensors and GGUF files |
//! | `spec` | lets a family say which tensors it needs, and how they are fused |
//! | `schemes` | decodes and encodes floats, q8, q4, GGUF's blocks and the quantised releases |
//! | `load` | matches the spec with the container, and streams the weights to the GPU |
//! | `calibration` | holds the measured size of each matrix's inputs, and reads llama.cpp's imatrix files |
//! | `export` | writes quantised checkpoints |
//! | `lora` | reads PEFT's LoRA adapters |

#[cfg(not(target_arch = "wasm32"))]
mod calibration;
mod checkpoint;
mod container;
mod export;
mod load;
mod lora;
mod schemes;
mod source;
mod spec;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

#[cfg(not(target_arch = "wasm32"))]
pub use calibration::Calibration;
#[cfg(feature = "cli")]
pub(crate) use calibration::imatrix::is_imatrix;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use calibration::imatrix::read_imatrix;
pub use checkpoint::{Checkpoint, Progress};
#[cfg(feature = "mpi")]
pub(crate) use container::fingerprint::fingerprint;
#[cfg(any(feature = "cli", feature = "desktop", all(feature = "web", target_arch = "wasm32")))]
pub(crate) use container::gguf::choice::GgufFile;
pub(crate) use container::gguf::header::Header as GgufHeader;
pub(crate) use container::gguf::metadata::Metadata as GgufMetadata;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub(crate) use container::gguf::parts::part_names as gguf_part_names;
#[cfg(test)]
pub(crate) use container::gguf::testing::GgufWriter;
pub(crate) use container::index::{Tensor, TensorIndex};
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use export::folder::write_quantised;
pub(crate) use load::layout::Layout;
pub(crate) use load::partition::Partition;
#[cfg(test)]
pub(crate) use load::random_init::uniform;
pub(crate) use load::tied_head::resolve_tied_head;
pub(crate) use load::upload::Weights;
pub(crate) use lora::{BaseModel, LoraAdapters};
#[cfg(any(feature = "desktop", feature = "web"))]
pub(crate) use schemes::methods::is_known_method;
pub(crate) use schemes::methods::is_mlx_release;
pub use schemes::quant::Quant;
#[cfg(all(feature = "hub", not(target_arch = "wasm32")))]
pub use source::hub::HubFiles;
#[cfg(any(feature = "cli", feature = "desktop"))]
pub(crate) use source::hub::{Address as HubAddress, Hub, entries, files_within};
#[cfg(all(feature = "web", target_arch = "wasm32"))]
pub(crate) use source::{Bytes, Pending, Source};
pub(crate) use spec::gguf_order::{GgufOrder, TiledHeads};
pub(crate) use spec::manifest::{Manifest, MatrixId, RandomInit, TensorId, VectorId};
pub(crate) use spec::matrix::{HeadSplit, MatrixSpec, Role};
pub(crate) use spec::slice::Slice;
#[cfg(test)]
pub(crate) use testing::{
    EditedFiles, FloatValues, MATRIX_BINDING_BYTES, dequantise, grouped_formats, loaded_bytes, message, quantise,
    seeded,
};
