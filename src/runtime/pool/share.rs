//! How much of a GPU one of several models gets.
//!
//! A share is fixed when its model loads, and the model's cache grows only within it. So a request never waits for memory
//! that another model's cache has taken.

use crate::engine::{DeviceMemory, MemoryPlan, place};
use crate::gpu::Caps;
use crate::{Checkpoint, EngineOptions, Result};

/// A context that the operator has not chosen is at most this long, which is enough for a coding agent.
const USUAL_CONTEXT: usize = 32_768;
/// Up to this length, the context comes before leaving room for other models.
const SHORT_CONTEXT: usize = 8192;

/// Returns the bytes that a model gets of `budget`, and sets the options so that it keeps within them. It refuses a model
/// that would not fit even alone.
pub async fn share_of_budget(
    checkpoint: &Checkpoint,
    options: &mut EngineOptions,
    budget: u64,
    caps: Caps,
) -> Result<u64> {
    let plan = MemoryPlan::for_model(checkpoint, options, caps).await?;
    options.max_sequences = plan.affordable_sequences(budget);
    let plan = plan.with_sequences(options.max_sequences);
    if !plan.fits(budget) {
        // Its experts may yet fit in host memory, and then it takes all of the GPU.
        place(checkpoint, options, &[DeviceMemory { caps, ..DeviceMemory::of_size(budget) }]).await?;
        return Ok(budget);
    }
    let context = *options.context.get_or_insert_with(|| {
        let with_half_of_the_rest = plan.longest_context(budget.midpoint(plan.total_bytes(0))).min(USUAL_CONTEXT);
        with_half_of_the_rest.max(plan.default_context(budget).min(SHORT_CONTEXT))
    });
    let more_tokens = options.cache_tokens.get_or_insert(context).saturating_sub(context) as u64;
    // The engine leaves a tenth of its cache's room to other programs.
    let more_bytes = more_tokens.saturating_mul(plan.cache_bytes_per_token()).saturating_mul(10) / 9;
    Ok(plan.total_bytes(context).saturating_add(more_bytes).min(budget))
}
