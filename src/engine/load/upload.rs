//! Streams one stage's weights to its device while its shaders compile, and allocates its cache.

use super::fit::size;
use super::scratch::precompiled_variants;
use super::spec::ModelSpec;
use crate::engine::runner::{LoadedModel, ModelRunner, StageConfig};
use crate::gpu::{Caps, Group};
use crate::weights::{Partition, Weights};
use crate::{Checkpoint, Gpu, Progress, Result, kernels};

/// `caps` are the device's capabilities, less those that failed the self-check. Under tensor parallelism, `group`
/// leads to the stage's other ranks.
pub async fn upload(
    gpu: &Gpu,
    caps: Caps,
    checkpoint: &Checkpoint,
    spec: ModelSpec,
    config: StageConfig,
    group: Option<Group>,
    progress: &mut dyn FnMut(Progress),
) -> Result<ModelRunner> {
    let manifest = &spec.builder.weights;
    let layout = spec.layout(config.quant)?;
    let [on_device, on_host] = layout.expert_bytes(manifest, &config.partition);
    if on_host > 0 {
        log::warn!(
            "{} has no room for {} of {} of experts; they stay in host memory, which is slower",
            gpu.summary().name,
            size(on_host),
            size(on_device + on_host)
        );
    }
    let compilation = gpu.compile_ahead(kernels::library, &precompiled_variants(&spec, &layout, &config, caps)?);
    let mut weights = Weights::load(gpu, checkpoint, manifest, &layout, &config.partition, progress).await?;
    weights.load_lora(gpu, manifest, &spec.adapters).await?;

    let mut draft_weights = None;
    if let Some(draft) = spec.draft_beside(&config.partition.layers) {
        let (manifest, layout) = (&draft.builder.weights, &draft.layout(config.quant)?);
        let progress = &mut |step: Progress| progress(Progress { what: "loading the draft", ..step });
        draft_weights = Some(Weights::load(gpu, &draft.checkpoint, manifest, layout, &Partition::ALL, progress).await?);
    }

    let memory = spec.allocate_state(&gpu.into(), &config, config.cache.initial, weights, draft_weights)?;
    let shape = spec.step_buffer_shape(&config.partition.layers, config.speculates);
    let loaded =
        LoadedModel { model: spec.model, drafter: spec.draft.map(|draft| draft.drafter), config, memory, group };
    compilation.finish().await;
    // A browser reports a failed allocation late, and that must not be taken for a kernel's fault.
    gpu.finish().await?;
    let runner = ModelRunner::new(gpu, caps, loaded, shape).await?;
    gpu.finish().await?;
    #[cfg(not(target_arch = "wasm32"))]
    gpu.save_pipelines();
    Ok(runner)
}
