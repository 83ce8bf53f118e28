//! Does what the model runner does, with an allocator that only counts. That tells a stage's scratch memory and its
//! shader variants before it has any weights.

use std::collections::HashSet;

use super::spec::ModelSpec;
use crate::Result;
use crate::engine::cache::CacheConfig;
use crate::engine::runner::{ModelMemory, PlanSource, StageConfig, StepBufferShape, StepBuffers};
use crate::gpu::{Allocator, Caps, Variant};
use crate::kernels::Step;
use crate::weights::{Layout, LoraAdapters, Partition, Weights};

/// Records every plan of a stage for a device with `caps`, and returns the bytes that the plans allocate in their
/// workspace. It fails if any buffer of the stage is larger than a binding, or any grid larger than a dispatch can be.
pub(super) fn activation_bytes(
    spec: &ModelSpec,
    layout: &Layout,
    config: &StageConfig,
    has_lora: bool,
    caps: Caps,
) -> Result<u64> {
    with_placeholders(spec, layout, config, caps, |source| {
        let counter = Allocator::counting(caps);
        let mut workspace = source.new_workspace(&counter)?;
        let step_data_bytes = counter.allocated_bytes();
        for layer in [config.partition.layers.start, config.partition.layers.end] {
            source.stage_inputs(&mut workspace, caps, layer)?;
        }
        for key in source.all_keys(has_lora) {
            source.record(&mut workspace, caps, key)?;
        }
        Ok(counter.allocated_bytes() - step_data_bytes)
    })
}

/// Returns the variants of the plans that are compiled while a stage loads, each once.
pub fn precompiled_variants(
    spec: &ModelSpec,
    layout: &Layout,
    config: &StageConfig,
    caps: Caps,
) -> Result<HashSet<Variant>> {
    with_placeholders(spec, layout, config, caps, |source| {
        let mut workspace = source.new_workspace(&Allocator::counting(caps))?;
        let mut variants = HashSet::new();
        for key in source.precompiled_keys(caps) {
            variants.extend(source.record(&mut workspace, caps, key)?.variants().cloned());
        }
        Ok(variants)
    })
}

/// Gives `record` a stage whose buffers exist only to be checked and bound.
fn with_placeholders<T>(
    spec: &ModelSpec,
    layout: &Layout,
    config: &StageConfig,
    caps: Caps,
    record: impl FnOnce(PlanSource) -> Result<T>,
) -> Result<T> {
    let placeholders = &Allocator::counting(caps);
    let shape = spec.step_buffer_shape(&config.partition.layers, config.speculates);
    record(PlanSource {
        model: &spec.model,
        drafter: spec.draft.as_ref().filter(|_| shape.samples).map(|draft| &*draft.drafter),
        config,
        memory: &placeholder_memory(placeholders, spec, layout, config)?,
        buffers: &StepBuffers::new(placeholders, shape, &config.cache, config.cache.limit())?,
    })
}

fn placeholder_memory(
    allocator: &Allocator,
    spec: &ModelSpec,
    layout: &Layout,
    config: &StageConfig,
) -> Result<ModelMemory> {
    let mut draft_weights = None;
    if let Some(draft) = spec.draft_beside(&config.partition.layers) {
        let (manifest, layout) = (&draft.builder.weights, &draft.layout(config.quant)?);
        draft_weights =
            Some(Weights::placeholders(allocator, manifest, layout, &Partition::ALL, &LoraAdapters::default())?);
    }
    let weights = Weights::placeholders(allocator, &spec.builder.weights, layout, &config.partition, &spec.adapters)?;
    spec.allocate_state(allocator, config, config.cache.limit(), weights, draft_weights)
}

/// The bytes of the logits, the sampler, the residual stream and the step's own data, without its block tables.
pub(super) fn step_buffer_bytes(shape: StepBufferShape, caps: Caps, cache: &CacheConfig) -> u64 {
    let counter = Allocator::counting(Caps { binding_bytes: u64::MAX, ..caps });
    let buffers = StepBuffers::new(&counter, shape, cache, cache.limit());
    let _held = buffers.expect("counting fails only at a binding limit");
    counter.allocated_bytes() + Step::bytes(0)
}
