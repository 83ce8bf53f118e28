//! What can be known and done from a checkpoint alone, without a GPU.

use super::EngineOptions;
use super::sizing::{ring_bytes, scratch_bytes};
use crate::kernels::PAGE_TOKENS;
use crate::layers::{Blueprint, Model};
use crate::weights::{Adapters, Config, Layout, TensorIndex};
use crate::{Checkpoint, Quant, Result, models};

/// A checkpoint's model, declared but not loaded.
pub(super) struct Survey {
    pub model: Model,
    pub blueprint: Blueprint,
    pub adapters: Adapters,
    config: Config,
    tensors: Option<TensorIndex>,
}

impl Survey {
    pub async fn new(checkpoint: &Checkpoint) -> Result<Self> {
        let config = checkpoint.config().await?;
        let (model, blueprint) = models::declare(&config, checkpoint.layer_limit())?;
        Ok(Self { model, blueprint, adapters: Adapters::default(), config, tensors: checkpoint.tensors().await? })
    }

    /// Also checks the options, and finds their adapters' places.
    pub async fn with_options(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        let survey = Self::new(checkpoint).await?;
        options.check(&survey.model)?;
        Ok(Self { adapters: Adapters::find(&options.adapters, &survey.blueprint.weights).await?, ..survey })
    }

    /// Of the weights and the adapters.
    pub fn bytes(&self, layout: &Layout) -> u64 {
        layout.bytes().saturating_add(self.adapters.bytes(&self.blueprint.weights))
    }

    /// Checks the checkpoint's tensors against the model's, and gives each its format.
    pub fn layout(&self, quant: Quant) -> Result<Layout> {
        Layout::new(&self.blueprint.weights, self.tensors.as_ref(), &self.config, quant)
    }

    /// The size of the weights with each `Quant` that the checkpoint allows, the largest first.
    pub fn weight_bytes(&self) -> Vec<(Quant, u64)> {
        let bytes = |quant| Some((quant, self.bytes(&self.layout(quant).ok()?)));
        Quant::ALL.into_iter().filter_map(bytes).collect()
    }
}

/// A model's shape, and the GPU memory that it takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Such as `Llama`.
    pub family: &'static str,
    /// The weights that are loaded; a tied head counts once.
    pub parameters: u64,
    /// As the config counts them.
    pub layers: usize,
    /// The width of the residual stream, and of an embedding.
    pub hidden_size: usize,
    /// Token ids are below this.
    pub vocab_size: usize,
    /// The longest sequence that the model allows.
    pub max_context: usize,
    /// The weights' bytes, with those of adapters, in each format that the checkpoint can be loaded in.
    pub weight_bytes: Vec<(Quant, u64)>,
    /// What the cache takes for each token of context, in the layers that have no window.
    pub cache_bytes_per_token: u64,
    /// An upper estimate of all else: activations, logits, windows, and state that does not grow with the context.
    pub scratch_bytes: u64,
}

/// Reads a checkpoint's config and tensor headers, and refuses what [`Engine::load`](super::Engine::load) would.
pub async fn inspect(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Inspection> {
    let survey = Survey::with_options(checkpoint, options).await?;
    let context_pages = options.context.unwrap_or(survey.model.max_context as usize).div_ceil(PAGE_TOKENS);
    Ok(Inspection {
        family: survey.model.family,
        parameters: survey.layout(options.quant)?.parameters(),
        layers: survey.model.layers.len(),
        hidden_size: survey.model.ends.width as usize,
        vocab_size: survey.model.ends.vocabulary as usize,
        max_context: survey.model.max_context as usize,
        weight_bytes: survey.weight_bytes(),
        cache_bytes_per_token: survey.blueprint.state.bytes_per_token(options.precision),
        scratch_bytes: scratch_bytes(&survey, options) + ring_bytes(&survey, options, context_pages as u64),
    })
}

/// Writes a checkpoint to the folder `out` that loads to the same weights as `checkpoint` does with `quant`.
#[cfg(not(target_arch = "wasm32"))]
pub async fn quantize(
    checkpoint: &Checkpoint,
    quant: Quant,
    out: &std::path::Path,
    shard_bytes: u64,
    progress: &mut dyn FnMut(crate::Progress),
) -> Result<()> {
    let survey = Survey::new(checkpoint).await?;
    let layout = survey.layout(quant)?;
    crate::weights::write_quantised(checkpoint, &survey.blueprint.weights, &layout, out, shard_bytes, progress).await
}
