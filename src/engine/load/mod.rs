//! From a checkpoint to a model on a device.
//!
//! Loading first declares the model ([`spec`]), then plans its memory ([`memory_plan`]) and places it on the devices
//! ([`placement`]). All that can be refused is refused by then. Only the last step, [`upload`], reads any weights.

mod device;
mod fit;
mod inspect;
mod memory_plan;
mod placement;
#[cfg(not(target_arch = "wasm32"))]
mod quantize;
mod scratch;
mod spec;
mod upload;

pub use device::{DeviceMemory, REFERENCE_CAPS};
pub use fit::size;
#[cfg(feature = "cli")]
pub use inspect::inspect_for;
pub use inspect::{Inspection, inspect};
#[cfg(any(test, feature = "cli", feature = "desktop", feature = "web"))]
pub use memory_plan::MemoryPlan;
#[cfg(any(feature = "desktop", feature = "web"))]
pub use memory_plan::SMALLEST_DEFAULT_CONTEXT;
pub use placement::configure_stages;
#[cfg(feature = "cli")]
pub use placement::{Placed, place};
#[cfg(not(target_arch = "wasm32"))]
pub use quantize::{quantize, quantize_calibrated, read_imatrix};
#[cfg(test)]
pub use scratch::precompiled_variants;
pub use spec::ModelSpec;
pub use upload::upload;
