//! The memory of a pooling model, and the plans that are recorded over it.

use crate::gpu::{Allocator, Buffer, Caps};
use crate::kernels::{
    self, Bucket, EmbeddedToken, MAX_ROWS, MAX_SPANS, PAGE_TOKENS, PlanConfig, PoolingParams, Recorder, Sampler,
    SamplerRows, Tensor, Workspace,
};
use crate::layers::{AttentionMode, Backbone, Hidden, Layer, Pass, PoolingModel, State};
use crate::models::PoolingSpec;
use crate::weights::Weights;
use crate::{EngineOptions, KvFormat, Precision, Result};

/// Each bucket has shaders of its own to compile, so there are few: for a query, for a passage, and for a full step.
pub const BUCKETS: [Bucket; 3] = [Bucket::Small(Bucket::MAX_SMALL), Bucket::Medium(128), Bucket::Large];

pub fn bucket_of(rows: u32) -> Bucket {
    BUCKETS.into_iter().find(|bucket| rows <= bucket.capacity()).unwrap_or(Bucket::Large)
}

/// The parts of a forward pass, each of which has a plan for each bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Embeddings,
    /// Only the keys and values of the layer with this index.
    CacheWrite(usize),
    Layer(usize),
    /// All layers in one plan, in which a layer's last dispatch can prepare the next one's input.
    AllLayers,
    Pooling,
    /// All that follows the pooling. Its rows are the step's spans.
    Head,
}

impl Part {
    /// The parts of a text that fits one step, up to its pooling.
    pub const FORWARD_PASS: [Self; 3] = [Self::Embeddings, Self::AllLayers, Self::Pooling];

    /// Lists the same for a text of several steps, which all pass one layer before any enters the next.
    pub fn layer_by_layer(model: &PoolingModel) -> impl Iterator<Item = Self> + use<> {
        [Self::Embeddings].into_iter().chain((0..model.layers.len()).map(Self::Layer)).chain([Self::Pooling])
    }
}

pub struct PoolingMemory {
    pub workspace: Workspace,
    pub residual: Tensor,
    /// This has a row for each span of the last step.
    pub output: Tensor,
    /// An encoder's rows of position and token type embeddings, for each row of the step.
    pub table_rows: Buffer,
    /// The [`PoolingParams`] of each span.
    pub params: Buffer,
    pooled: Tensor,
    /// The embedding look-up binds one, although every token here comes from the host.
    sampler: Sampler,
    weights: Weights,
    state: State,
    precision: Precision,
    kv_format: KvFormat,
}

impl PoolingMemory {
    /// Allocates all but the weights, for texts of up to `context` tokens.
    pub fn new(
        allocator: &Allocator,
        spec: &PoolingSpec,
        weights: Weights,
        options: &EngineOptions,
        context: usize,
    ) -> Result<Self> {
        let (model, context_pages) = (&spec.model, context.div_ceil(PAGE_TOKENS));
        // Each span of a step may end in a page that is nearly empty.
        let pages = context_pages.max(MAX_SPANS + MAX_ROWS / PAGE_TOKENS);
        let pooled = Tensor::new(allocator, "pooled hidden states", MAX_ROWS, model.hidden_size)?;
        Ok(Self {
            workspace: Workspace::new(allocator, pages)?.with_max_sequence_pages(context_pages),
            residual: Tensor::new(allocator, "the residual stream", MAX_ROWS, model.hidden_size)?,
            output: match model.classifier {
                Some(_) => Tensor::new(allocator, "scores", MAX_ROWS, 1)?,
                None => pooled.clone(),
            },
            table_rows: allocator.buffer("positions and token types", (MAX_ROWS * size_of::<[u32; 2]>()) as u64)?,
            params: allocator.buffer("the spans' pooling", (MAX_SPANS * size_of::<PoolingParams>()) as u64)?,
            pooled,
            sampler: Sampler::with_rows(allocator, 1, SamplerRows { scores: 1, tables: 1 }, 1)?,
            weights,
            state: spec.builder.state.allocate_for_one_layer(allocator, options.kv_format(), pages as u64)?,
            precision: options.precision,
            kv_format: options.kv_format(),
        })
    }

    pub fn record(&mut self, model: &PoolingModel, caps: Caps, part: Part, bucket: Bucket) -> Result<Recorder<'_>> {
        let config = PlanConfig { kv_format: self.kv_format, ..PlanConfig::new(caps, self.precision, bucket) };
        let recorder = Recorder::new(&mut self.workspace, config);
        let mut pass = Pass { recorder, weights: &self.weights, state: &self.state };
        let (residual, hidden) = (&self.residual, &mut Hidden::new(&self.residual));
        match part {
            Part::Embeddings => {
                let table = &pass.weights[model.embedding];
                kernels::embedding(&mut pass.recorder, table, EmbeddedToken::Own, &self.sampler, residual)?;
                if let Backbone::Encoder(embeddings) = &model.backbone {
                    embeddings.record(&mut pass, &self.table_rows, residual)?;
                }
            }
            Part::CacheWrite(layer) => model.layers[layer].record_cache_write(&mut pass, hidden)?,
            Part::Layer(layer) => model.layers[layer].record(&mut pass, hidden, AttentionMode::Causal)?,
            Part::AllLayers => {
                model.layers.iter().try_for_each(|layer| layer.record(&mut pass, hidden, AttentionMode::Causal))?;
            }
            Part::Pooling => model.record_pooling(&mut pass, &self.params, residual, &self.pooled)?,
            Part::Head => model.record_head(&mut pass, &self.params, &self.pooled, &self.output)?,
        }
        Ok(pass.recorder)
    }
}
