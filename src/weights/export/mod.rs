//! Writes a model as a quantised checkpoint, to a folder or, in a browser, as it is read.

#[cfg(any(test, all(feature = "web", target_arch = "wasm32")))]
pub mod converted;
#[cfg(not(target_arch = "wasm32"))]
pub mod folder;
#[cfg(not(target_arch = "wasm32"))]
pub mod shards;
#[cfg(any(not(target_arch = "wasm32"), feature = "web"))]
pub mod tensor_list;
