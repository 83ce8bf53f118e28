//! What can be known and done from a checkpoint alone, without a GPU.

use std::ops::Range;

use super::sizing::{Demand, pages_of};
use super::{Draft, EngineOptions};
use crate::layers::{Blueprint, Drafter, Model, StateSpec};
use crate::weights::{Adapters, BaseModel, Config, Layout, Share, TensorIndex};
use crate::{Checkpoint, Error, Quant, Result, models};

/// A checkpoint's model, declared but not loaded.
pub(super) struct Survey {
    pub model: Model,
    pub blueprint: Blueprint,
    pub adapters: Adapters,
    pub draft: Option<DraftSurvey>,
    config: Config,
    tensors: Option<TensorIndex>,
}

pub(super) struct DraftSurvey {
    pub drafter: Box<dyn Drafter>,
    /// Unless it is the model's own head, and so in the model's blueprint.
    pub own: Option<DraftFiles>,
}

pub(super) struct DraftFiles {
    pub checkpoint: Checkpoint,
    pub blueprint: Blueprint,
    config: Config,
    tensors: Option<TensorIndex>,
}

impl DraftFiles {
    /// A draft that was saved quantised stays as it is.
    pub fn layout(&self, quant: Quant) -> Result<Layout> {
        let quant = if Quant::stored(&self.config)? == Quant::None { quant } else { Quant::None };
        Layout::new(&self.blueprint.weights, self.tensors.as_ref(), &self.config, quant)
    }
}

impl Survey {
    pub async fn new(checkpoint: &Checkpoint) -> Result<Self> {
        let (config, tensors) = models::read_checkpoint(checkpoint).await?;
        let (model, blueprint) = models::declare(&config, checkpoint.layer_limit())?;
        Ok(Self { model, blueprint, adapters: Adapters::default(), draft: None, config, tensors })
    }

    /// Also checks the options, declares their draft, and finds their adapters' places.
    pub async fn with_options(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        let mut survey = Self::new(checkpoint).await?;
        options.check(&survey.model)?;
        match &options.draft {
            None | Some(Draft::Ngram) => {}
            Some(Draft::Mtp) => survey.add_mtp()?,
            Some(Draft::Checkpoint(draft)) => survey.add_draft(checkpoint, draft).await.map_err(|cause| {
                Error::Checkpoint(format!("the draft {} cannot serve this model: {cause}", draft.name()))
            })?,
        }
        let manifest = &survey.blueprint.weights;
        let base = BaseModel { checkpoint, config: &survey.config, tensors: survey.tensors.as_ref(), manifest };
        Ok(Self { adapters: Adapters::find(&options.adapters, base).await?, ..survey })
    }

    fn add_mtp(&mut self) -> Result<()> {
        self.layout(Quant::None)?;
        let drafter = models::declare_mtp(&self.config, &self.model, &mut self.blueprint)?;
        self.draft = Some(DraftSurvey { drafter, own: None });
        let incomplete = |cause| Error::Checkpoint(format!("this checkpoint has no whole MTP head: {cause}"));
        self.layout(Quant::None).map(drop).map_err(incomplete)
    }

    async fn add_draft(&mut self, target: &Checkpoint, checkpoint: &Checkpoint) -> Result<()> {
        let (config, tensors) = models::read_checkpoint(checkpoint).await?;
        let files = models::Files { checkpoint, config: &config, tensors: tensors.as_ref() };
        let (drafter, blueprint) = models::declare_draft(files, (&self.model, target), &mut self.blueprint).await?;
        let own = DraftFiles { checkpoint: checkpoint.clone(), blueprint, config, tensors };
        own.layout(Quant::None)?;
        self.draft = Some(DraftSurvey { drafter, own: Some(own) });
        Ok(())
    }

    pub fn draft_files(&self) -> Option<&DraftFiles> {
        self.draft.as_ref()?.own.as_ref()
    }

    pub fn has_head(&self, layers: &Range<usize>) -> bool {
        layers.end == self.model.layers.len()
    }

    /// What a device with these layers has: those of the model's blueprint, and beside the head all of the draft's.
    pub fn blueprints(&self, layers: &Range<usize>) -> impl Iterator<Item = (&Blueprint, Range<usize>)> {
        let draft =
            self.draft_files().filter(|_| self.has_head(layers)).map(|files| (&files.blueprint, Share::ALL.layers));
        [(&self.blueprint, layers.clone())].into_iter().chain(draft)
    }

    pub fn state(&self, layers: &Range<usize>) -> StateSpec {
        let states = self.blueprints(layers).map(|(blueprint, layers)| blueprint.state.within(&layers));
        states.fold(StateSpec::default(), StateSpec::joined)
    }

    /// Of the layers' weights, the adapters and, beside the head, the draft.
    pub fn bytes(&self, quant: Quant, layers: &Range<usize>) -> Result<u64> {
        let (own, draft) =
            (self.layout(quant)?.bytes_of(&self.blueprint.weights, layers), self.draft_bytes(quant, layers)?);
        Ok(own.saturating_add(self.adapters.bytes(&self.blueprint.weights)).saturating_add(draft))
    }

    /// For each layer: its weights, with those of the ends and the draft in the first and the last.
    pub fn layer_bytes(&self, quant: Quant) -> Result<Vec<u64>> {
        let layout = self.layout(quant)?;
        let bytes =
            |one| Ok(layout.bytes_of(&self.blueprint.weights, &one).saturating_add(self.draft_bytes(quant, &one)?));
        (0..self.model.layers.len()).map(|layer| layer..layer + 1).map(bytes).collect()
    }

    fn draft_bytes(&self, quant: Quant, layers: &Range<usize>) -> Result<u64> {
        self.draft_files().filter(|_| self.has_head(layers)).map_or(Ok(0), |files| Ok(files.layout(quant)?.bytes()))
    }

    /// Checks the checkpoint's tensors against the model's, and gives each its format.
    pub fn layout(&self, quant: Quant) -> Result<Layout> {
        Layout::new(&self.blueprint.weights, self.tensors.as_ref(), &self.config, quant)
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
    /// The weights' bytes, with those of adapters and of a draft, in each format that the checkpoint can be loaded in.
    pub weight_bytes: Vec<(Quant, u64)>,
    /// What the cache takes for each token of context, in the layers that have no window.
    pub cache_bytes_per_token: u64,
    /// An upper estimate of all else: activations, logits, windows, and state that does not grow with the context.
    pub scratch_bytes: u64,
}

/// Reads a checkpoint's config and tensor headers, and refuses what [`Engine::load`](super::Engine::load) would.
pub async fn inspect(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Inspection> {
    let survey = Survey::with_options(checkpoint, options).await?;
    let (layers, context) =
        (0..survey.model.layers.len(), options.context.unwrap_or(survey.model.max_context as usize));
    let demand = Demand::new(&survey, layers.clone(), options)?;
    Ok(Inspection {
        family: survey.model.family,
        parameters: survey.layout(options.quant)?.parameters(),
        layers: survey.model.layers.len(),
        hidden_size: survey.model.ends.width as usize,
        vocab_size: survey.model.ends.vocabulary as usize,
        max_context: survey.model.max_context as usize,
        weight_bytes: Quant::ALL
            .into_iter()
            .filter_map(|quant| Some((quant, survey.bytes(quant, &layers).ok()?)))
            .collect(),
        cache_bytes_per_token: demand.state.bytes_per_token(options.precision),
        scratch_bytes: demand.scratch_bytes() + demand.ring_bytes(pages_of(context)),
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
    let mut survey = Survey::new(checkpoint).await?;
    // The copy keeps the checkpoint's MTP head, if it has one.
    if survey.add_mtp().is_err() {
        survey = Survey::new(checkpoint).await?;
    }
    let layout = survey.layout(quant)?;
    crate::weights::write_quantised(checkpoint, &survey.blueprint.weights, &layout, out, shard_bytes, progress).await
}
