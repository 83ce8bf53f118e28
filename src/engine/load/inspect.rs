//! A model's shape and memory, from its checkpoint alone.

use super::device::REFERENCE_CAPS;
use super::memory_plan::{MemoryPlan, MemoryPlanner};
use super::spec::ModelSpec;
use crate::engine::options::EngineOptions;
use crate::gpu::Caps;
use crate::{Checkpoint, Quant, Result};

/// A model's shape, and the GPU memory that it takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// The model's family, such as `Llama`.
    pub family: &'static str,
    /// The number of weights that are loaded; a tied LM head counts once.
    pub parameters: u64,
    /// The number of layers, as the config counts them.
    pub layers: usize,
    /// The width of the residual stream, and of an embedding.
    pub hidden_size: usize,
    /// Token ids are below this.
    pub vocab_size: usize,
    /// The longest sequence that the model allows.
    pub max_context: usize,
    /// The weights' bytes, with those of adapters and of a draft, in each format that the checkpoint can be loaded in.
    pub weight_bytes: Vec<(Quant, u64)>,
    /// What the KV cache takes for each token of context, in the layers that have no sliding window.
    pub cache_bytes_per_token: u64,
    /// All else, in any of those formats: activations, logits, sliding windows and recurrent state.
    pub scratch_bytes: u64,
    /// The memory plan for each of the formats in `weight_bytes`, in the same order.
    #[cfg_attr(
        not(any(test, feature = "cli", feature = "desktop", feature = "web")),
        expect(dead_code, reason = "only front ends ask")
    )]
    pub(crate) plans: Vec<MemoryPlan>,
}

/// Reads a checkpoint's config and tensor headers, and refuses what [`Engine::load`](crate::Engine::load) would on any
/// device. The memory is that which a usual discrete GPU needs.
pub async fn inspect(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Inspection> {
    inspect_for(checkpoint, options, REFERENCE_CAPS).await
}

/// Does what [`inspect`] does for a device with these features and limits.
pub async fn inspect_for(checkpoint: &Checkpoint, options: &EngineOptions, caps: Caps) -> Result<Inspection> {
    let spec = ModelSpec::with_options(checkpoint, options).await?;
    let layers = spec.model.layers.len();
    let max_context = spec.model.max_context as usize;
    let planner = MemoryPlanner::new(&spec, 0..layers, options);
    let chosen = planner.plan(options.quant, caps)?;
    let mut plans = Vec::new();
    for quant in Quant::ALL {
        if quant == options.quant {
            plans.push(chosen.clone());
        } else if let Ok(plan) = planner.plan(quant, caps) {
            plans.push(plan);
        }
    }
    Ok(Inspection {
        family: spec.model.family,
        parameters: spec.layout(options.quant)?.parameters(),
        layers,
        hidden_size: spec.model.embedding_and_head.hidden_size as usize,
        vocab_size: spec.model.embedding_and_head.vocab_size as usize,
        max_context,
        weight_bytes: plans.iter().map(|plan| (plan.quant, plan.weight_bytes)).collect(),
        cache_bytes_per_token: chosen.cache_bytes_per_token(),
        scratch_bytes: chosen.scratch_bytes(options.context.unwrap_or(max_context)),
        plans,
    })
}
