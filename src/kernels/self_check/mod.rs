//! Runs single operations on small inputs with known results. `engine/check/` decides which, and what a failure means.

mod formats;
mod sampling;

pub use formats::{CHECKED_FORMATS, check_format, format_variants};
pub use sampling::check_sampling;

use super::{DynamicDims, Recorder};
use crate::Result;
use crate::gpu::Gpu;

const LABEL: &str = "the self-check";

/// Compiles what has been recorded, and submits it.
async fn run(gpu: &Gpu, recorder: Recorder<'_>, dims: DynamicDims) -> Result<()> {
    gpu.compile_ahead(super::library, recorder.variants()).finish().await;
    let mut commands = gpu.commands();
    commands.run(&recorder.compile()?, &dims);
    commands.submit();
    Ok(())
}
