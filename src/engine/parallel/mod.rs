//! A model on several devices: split by layers into the stages of a pipeline, each of which may be sharded over several
//! ranks of tensor parallelism.
//!
//! The engine's own device is the first rank of the last stage, and has the sampler and any draft. Each other device is a
//! [`Stage`], which takes a micro-batch, runs its layers and passes the intermediate tensors on through host memory.

#[cfg(not(target_arch = "wasm32"))]
mod communicator;
mod partition;
#[cfg(not(target_arch = "wasm32"))]
mod stage;
#[cfg(not(target_arch = "wasm32"))]
mod threads;

#[cfg(feature = "cli")]
pub use communicator::AbsentRanks;
#[cfg(not(target_arch = "wasm32"))]
pub use communicator::{Shutdown, ThreadCommunicator};
pub use partition::{partition_layers, ranks_per_stage};
#[cfg(not(target_arch = "wasm32"))]
pub use stage::Stage;
#[cfg(not(target_arch = "wasm32"))]
pub use threads::ThreadPipeline;
