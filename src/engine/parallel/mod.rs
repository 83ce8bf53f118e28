//! Pipeline parallelism: a model split by layers over several devices.
//!
//! The engine's own device has the last layers, the LM head and any draft. Each of the others is a [`Stage`], which
//! takes a micro-batch, runs its layers and passes the intermediate tensors on through host memory.

mod partition;
#[cfg(not(target_arch = "wasm32"))]
mod stage;

pub use partition::partition_layers;
#[cfg(not(target_arch = "wasm32"))]
pub use stage::Stage;
