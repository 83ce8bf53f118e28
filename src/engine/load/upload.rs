//! Streams one stage's weights to its device, and allocates its cache.

use super::fit::size;
use super::spec::{DraftSpec, ModelSpec};
use crate::engine::plans::{Loaded, LoadedDraft, Plans};
use crate::engine::runner::StageConfig;
use crate::layers::Gait;
use crate::weights::{Share, Weights};
use crate::{Checkpoint, Gpu, Progress, Result};

pub async fn upload(
    gpu: &Gpu,
    checkpoint: &Checkpoint,
    spec: ModelSpec,
    config: StageConfig,
    progress: &mut dyn FnMut(Progress),
) -> Result<Plans> {
    let layout = spec.layout(config.quant)?;
    let ModelSpec { model, blueprint, adapters, draft, .. } = spec;
    let [on_device, on_host] = layout.expert_bytes(&blueprint.weights, &config.share);
    if on_host > 0 {
        log::warn!(
            "{} has no room for {} of {} of experts; they stay in host memory, which is slower",
            gpu.summary().name,
            size(on_host),
            size(on_device + on_host)
        );
    }
    let mut weights = Weights::load(gpu, checkpoint, &blueprint.weights, &layout, &config.share, progress).await?;
    weights.adapt(gpu, &blueprint.weights, &adapters).await?;
    let draft = match draft {
        Some(draft) => Some(upload_draft(gpu, draft, &config, progress).await?),
        None => None,
    };
    let state =
        blueprint.state.within(&config.share.layers).allocate(gpu, config.precision, config.sizes.capacity())?;
    let plans = Plans::new(gpu, Loaded { model, weights, state, draft }, config).await?;
    gpu.finish().await?;
    Ok(plans)
}

async fn upload_draft(
    gpu: &Gpu,
    DraftSpec { drafter, files }: DraftSpec,
    config: &StageConfig,
    progress: &mut dyn FnMut(Progress),
) -> Result<LoadedDraft> {
    let Some(files) = files else { return Ok(LoadedDraft { drafter, weights: None, state: None }) };
    let layout = files.layout(config.quant)?;
    let progress = &mut |step: Progress| progress(Progress { what: "loading the draft", ..step });
    let weights =
        Weights::load(gpu, &files.checkpoint, &files.blueprint.weights, &layout, &Share::ALL, progress).await?;
    // A draft head keeps its state in the target's cache, and a draft model has a cache of its own.
    let mut state = None;
    if drafter.gait() == Gait::Model {
        state = Some(files.blueprint.state.allocate(gpu, config.precision, config.sizes.capacity())?);
    }
    Ok(LoadedDraft { drafter, weights: Some(weights), state })
}
