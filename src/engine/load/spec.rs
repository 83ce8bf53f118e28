//! A checkpoint's model, declared but not loaded: all that can be known without a GPU and without reading weights.

use std::ops::Range;

use crate::config::Config;
use crate::engine::cache::{CacheConfig, CacheSize};
use crate::engine::options::{Draft, EngineOptions};
use crate::engine::runner::{ModelMemory, StageConfig, StepBufferShape};
use crate::gpu::Allocator;
use crate::layers::{DraftMethod, Drafter, Model, ModelBuilder, Rank, StateSpec};
use crate::weights::{BaseModel, Layout, LoraAdapters, Partition, TensorIndex, Weights};
use crate::{Checkpoint, Error, Quant, Result, models};

pub struct ModelSpec {
    pub model: Model,
    /// The weights and the state that the model's layers have declared.
    pub builder: ModelBuilder,
    pub adapters: LoraAdapters,
    pub draft: Option<DraftSpec>,
    /// The rank of tensor parallelism that the layers are sharded for.
    pub rank: Rank,
    /// See [`StageConfig::has_draft_head`]. A later rank knows this, but has no draft.
    has_draft_head: bool,
    pub(super) config: Config,
    /// The headers of the stored tensors. A folder with only a config has none.
    tensors: Option<TensorIndex>,
}

pub struct DraftSpec {
    pub drafter: Box<dyn Drafter>,
    /// The draft's own checkpoint. An MTP head has none, since it is declared with the model.
    pub files: Option<DraftFiles>,
}

pub struct DraftFiles {
    pub checkpoint: Checkpoint,
    pub builder: ModelBuilder,
    config: Config,
    tensors: Option<TensorIndex>,
}

impl DraftFiles {
    /// Gives each of the draft's tensors its format. A draft that was saved quantised stays as it is.
    pub fn layout(&self, quant: Quant) -> Result<Layout> {
        let has_blocks = self.tensors.as_ref().and_then(TensorIndex::main_block_type).is_some();
        let quant = if Quant::stored(&self.config)? == Quant::None && !has_blocks { quant } else { Quant::None };
        Layout::new(&self.builder.weights, self.tensors.as_ref(), &self.config, quant)
    }
}

impl ModelSpec {
    pub async fn new(checkpoint: &Checkpoint) -> Result<Self> {
        Self::declare(checkpoint, Rank::default(), false).await
    }

    async fn declare(checkpoint: &Checkpoint, rank: Rank, has_draft_head: bool) -> Result<Self> {
        let (config, tensors) = models::read_checkpoint(checkpoint).await?;
        let builder = ModelBuilder { rank, keeps_vocabulary_whole: has_draft_head, ..ModelBuilder::default() };
        let (model, builder) = models::declare_with(&config, checkpoint.layer_limit(), builder)?;
        let adapters = LoraAdapters::default();
        Ok(Self { model, builder, adapters, draft: None, rank, has_draft_head, config, tensors })
    }

    /// Also checks the options, declares their draft, and matches their LoRA adapters with the model's matrices.
    pub async fn with_options(checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        Self::new(checkpoint).await?.completed(checkpoint, options).await
    }

    /// Does the same for each of so many `ranks` of tensor parallelism. Only the first has the draft.
    pub async fn of_ranks(checkpoint: &Checkpoint, options: &EngineOptions, ranks: usize) -> Result<Vec<Self>> {
        let whole = Self::with_options(checkpoint, options).await?;
        if ranks == 1 {
            return Ok(vec![whole]);
        }
        let mut specs = Vec::new();
        for index in 0..ranks as u32 {
            let spec = Self::declare(checkpoint, Rank { index, count: ranks as u32 }, whole.has_draft_head).await?;
            let draft = options.draft.clone().filter(|_| index == 0);
            specs.push(spec.completed(checkpoint, &EngineOptions { draft, ..options.clone() }).await?);
        }
        Ok(specs)
    }

    /// Declares the model for a device other than the engine's.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn of_stage(checkpoint: &Checkpoint, adapters: &[Checkpoint], config: &StageConfig) -> Result<Self> {
        let options = EngineOptions { adapters: adapters.to_vec(), ..EngineOptions::default() };
        Self::declare(checkpoint, config.rank, config.has_draft_head).await?.completed(checkpoint, &options).await
    }

    async fn completed(self, checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Self> {
        let mut spec = self;
        options.check(&spec.model)?;
        match &options.draft {
            None | Some(Draft::Ngram) => {}
            Some(Draft::Mtp) => spec.add_mtp()?,
            Some(Draft::Checkpoint(draft)) => spec.add_draft(checkpoint, draft).await.map_err(|cause| {
                Error::Checkpoint(format!("the draft {} cannot serve this model: {cause}", draft.name()))
            })?,
        }
        spec.has_draft_head |= spec.draft.as_ref().is_some_and(|it| it.drafter.method() != DraftMethod::DraftModel);
        let manifest = &spec.builder.weights;
        let base = BaseModel { checkpoint, config: &spec.config, tensors: spec.tensors.as_ref(), manifest };
        Ok(Self { adapters: LoraAdapters::find(&options.adapters, base).await?, ..spec })
    }

    /// Declares the checkpoint's head for multi-token prediction as the draft.
    pub(super) fn add_mtp(&mut self) -> Result<()> {
        // A fault of the model itself must not be blamed on the head.
        self.layout(Quant::None)?;
        let drafter = models::declare_mtp(&self.config, &self.model, &mut self.builder)?;
        self.draft = Some(DraftSpec { drafter, files: None });
        match self.layout(Quant::None) {
            Ok(_) => Ok(()),
            Err(cause) => Err(Error::Checkpoint(format!("this checkpoint has no whole MTP head: {cause}"))),
        }
    }

    async fn add_draft(&mut self, target: &Checkpoint, checkpoint: &Checkpoint) -> Result<()> {
        let (config, tensors) = models::read_checkpoint(checkpoint).await?;
        let files = models::Files { checkpoint, config: &config, tensors: tensors.as_ref() };
        let (drafter, builder) = models::declare_draft(files, (&self.model, target), &mut self.builder).await?;
        let files = DraftFiles { checkpoint: checkpoint.clone(), builder, config, tensors };
        files.layout(Quant::None)?;
        self.draft = Some(DraftSpec { drafter, files: Some(files) });
        Ok(())
    }

    /// Checks the checkpoint's tensors against the model's, and gives each its format.
    pub fn layout(&self, quant: Quant) -> Result<Layout> {
        Layout::new(&self.builder.weights, self.tensors.as_ref(), &self.config, quant)
    }

    /// The state that a draft model keeps in a cache of its own. A draft head keeps its state in the target's.
    pub fn draft_model_state(&self) -> Option<&StateSpec> {
        let DraftSpec { drafter, files } = self.draft.as_ref()?;
        if drafter.method() == DraftMethod::DraftModel { Some(&files.as_ref()?.builder.state) } else { None }
    }

    /// Allocates a stage's cache in this `size`, and that of a draft model beside it, to go with their weights.
    pub(super) fn allocate_state(
        &self,
        allocator: &Allocator,
        config: &StageConfig,
        size: CacheSize,
        weights: Weights,
        draft_weights: Option<Weights>,
    ) -> Result<ModelMemory> {
        let layers = &config.partition.layers;
        let allocate = |spec: &StateSpec| spec.allocate(allocator, config.kv_format, config.cache.capacity(size));
        let draft_state = match self.draft_model_state() {
            Some(spec) if self.has_head(layers) => Some(allocate(spec)?),
            _ => None,
        };
        Ok(ModelMemory { weights, state: allocate(&self.builder.state.within(layers))?, draft_weights, draft_state })
    }

    pub(super) fn step_buffer_shape(&self, layers: &Range<usize>, speculates: bool) -> StepBufferShape {
        StepBufferShape {
            hidden_size: self.model.embedding_and_head.hidden_size,
            vocab_size: self.model.embedding_and_head.vocab_size,
            samples: self.has_head(layers) && self.rank.is_first(),
            head_shard_size: self.model.embedding_and_head.vocabulary.own_size().filter(|_| self.has_head(layers)),
            has_drafter: self.draft.is_some(),
            speculates,
        }
    }

    /// The settings of a stage that holds `share` of the model.
    pub(super) fn stage_config(
        &self,
        options: &EngineOptions,
        partition: Partition,
        cache: CacheConfig,
    ) -> StageConfig {
        StageConfig {
            partition,
            rank: self.rank,
            cache,
            quant: options.quant,
            precision: options.precision,
            kv_format: options.kv_format(),
            speculates: options.draft.is_some(),
            has_draft_head: self.has_draft_head,
            aux_layers: self.draft.as_ref().map_or(Vec::new(), |draft| draft.drafter.aux_layers().to_vec()),
            has_lora: !options.adapters.is_empty(),
            chunk: options.chunk.min(crate::kernels::MAX_ROWS),
            precompile: options.precompile,
        }
    }

    /// Whether the device with these layers has the LM head, and with it any draft.
    pub(super) fn has_head(&self, layers: &Range<usize>) -> bool {
        layers.end == self.model.layers.len()
    }

    /// The draft's own checkpoint, if the device with these layers holds it.
    pub(super) fn draft_beside(&self, layers: &Range<usize>) -> Option<&DraftFiles> {
        if self.has_head(layers) { self.draft.as_ref()?.files.as_ref() } else { None }
    }

    /// The state of sequences on the device with these layers.
    pub(super) fn state(&self, layers: &Range<usize>) -> StateSpec {
        let own = self.builder.state.within(layers);
        match self.draft_beside(layers) {
            Some(draft) => own.joined(draft.builder.state.clone()),
            None => own,
        }
    }

    /// The weights of these layers, of the LoRA adapters and of a draft beside them. `layout` is that of `quant`.
    pub(super) fn weight_bytes(&self, layout: &Layout, quant: Quant, layers: &Range<usize>) -> Result<u64> {
        let adapters = self.adapters.bytes(&self.builder.weights);
        Ok(self.bytes_without_adapters(layout, quant, layers)?.saturating_add(adapters))
    }

    /// The weights of each layer. The first layer counts the embedding, and the last the LM head and the draft.
    pub(super) fn layer_bytes(&self, quant: Quant) -> Result<Vec<u64>> {
        let layout = self.layout(quant)?;
        let layers = 0..self.model.layers.len();
        layers.map(|layer| self.bytes_without_adapters(&layout, quant, &(layer..layer + 1))).collect()
    }

    fn bytes_without_adapters(&self, layout: &Layout, quant: Quant, layers: &Range<usize>) -> Result<u64> {
        let draft = match self.draft_beside(layers) {
            Some(draft) => draft.layout(quant)?.bytes(),
            None => 0,
        };
        Ok(layout.bytes_of(&self.builder.weights, layers).saturating_add(draft))
    }
}
