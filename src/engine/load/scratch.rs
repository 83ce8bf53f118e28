//! Measures scratch memory, by doing what the model runner does with an allocator that only counts.

use super::spec::ModelSpec;
use crate::Result;
use crate::engine::runner::{ModelMemory, PlanSource, StageConfig, StepBufferShape, StepBuffers};
use crate::gpu::{Allocator, Caps};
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
    // What this allocator counts is known by other means. Its buffers exist only to be checked and bound.
    let placeholders = &Allocator::counting(caps);
    let shape = spec.step_buffer_shape(&config.partition.layers, config.speculates);
    let source = PlanSource {
        model: &spec.model,
        drafter: spec.draft.as_ref().filter(|_| shape.has_head).map(|draft| &*draft.drafter),
        config,
        memory: &placeholder_memory(placeholders, spec, layout, config)?,
        buffers: &StepBuffers::new(placeholders, shape, config.cache.sequences, config.cache.outputs)?,
    };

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
    spec.allocate_state(allocator, config, weights, draft_weights)
}

/// The bytes of the logits, the sampler, the residual stream and the step's own data, without its block tables.
pub(super) fn step_buffer_bytes(shape: StepBufferShape, caps: Caps, sequences: usize) -> u64 {
    let counter = Allocator::counting(Caps { binding_bytes: u64::MAX, ..caps });
    let buffers = StepBuffers::new(&counter, shape, sequences, shape.max_outputs(caps, sequences));
    let _held = buffers.expect("counting fails only at a binding limit");
    counter.allocated_bytes() + Step::bytes(0)
}
