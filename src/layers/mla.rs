//! Multi-head latent attention (MLA), dense or sparse. Only a latent and one RoPE key are cached for each token.

use super::tensor_parallel::RowParallelLinear;
use super::{AttentionMode, Hidden, Layer, ModelBuilder, Norm, Pass, PoolId, UniformInit};
use crate::Result;
use crate::kernels::{
    self, Columns, Epilogue, IndexerInputs, IndexerShape, IntermediateTensor, MatmulInput, MlaLayer, MlaShape, QUERIES,
    Rope, Scratch, Selection, Tensor,
};
use crate::weights::{HeadSplit, MatrixId, MatrixSpec, Role, Slice, VectorId};

static LATENTS: Scratch = Scratch::new("latent projections");
static INDEXER_HEAD_WEIGHTS: Scratch = Scratch::new("indexer head weights");

/// The settings of one latent attention layer.
#[derive(Clone)]
pub struct MlaSpec {
    pub shape: MlaShape,
    pub rope: Rope,
    /// The epsilon of the latents' norms.
    pub epsilon: f32,
    pub sparsity: Sparsity,
}

/// Which earlier positions a layer attends to.
#[derive(Clone, Copy, Debug)]
pub enum Sparsity {
    /// The layer attends to all of them.
    Dense,
    /// The layer attends to what its indexer selects. The indexer needs the queries' latent.
    Indexed(IndexerShape),
    /// The layer attends to what the last layer with an indexer selected.
    Shared { top_k: u32 },
}

/// `x += o_proj(attention(norm(x)))`
pub struct Mla {
    norm: Norm,
    /// This has the heads of this device alone.
    spec: MlaSpec,
    /// This makes `[queries or their latent | KV latent | RoPE key | indexer key]`.
    input_proj: MatrixId,
    kv_norm: Norm,
    query_latent: Option<QueryLatent>,
    indexer: Option<Indexer>,
    kv_b_proj: MatrixId,
    o_proj: RowParallelLinear,
    pool: PoolId,
}

/// The way from the queries' latent to the queries, in a model that has such a latent.
#[derive(Clone, Copy)]
struct QueryLatent {
    norm: Norm,
    /// This makes `[queries | indexer queries]`.
    q_b_proj: MatrixId,
}

/// The indexer's own weights and cache. Its queries and its key are fused into the layer's projections.
struct Indexer {
    shape: IndexerShape,
    weights_proj: MatrixId,
    key_norm: VectorId,
    pool: PoolId,
}

/// What the first half of the layer leaves for the second.
struct Prepared {
    queries: Tensor,
    selection: Option<Selection>,
}

impl Mla {
    /// Tensor parallelism deals out the heads. The latents, their cache and the indexer are replicated.
    pub fn declare(builder: &mut ModelBuilder, module: &str, norm: Norm, spec: MlaSpec) -> Self {
        let shape = spec.shape;
        let name = |part: &str| format!("{module}.{part}");
        let index = if let Sparsity::Indexed(index) = spec.sparsity { Some(index) } else { None };
        let (heads, summand) = builder.rank.slice(shape.heads);
        let queries = heads.times(shape.qk_nope_head_dim + shape.qk_rope_head_dim);
        let mut input_parts = vec![
            if shape.q_lora_rank > 0 {
                ("q_a_proj", Slice::all(shape.q_lora_rank))
            } else {
                ("q_proj", queries.clone())
            },
            ("kv_a_proj_with_mqa", Slice::all(shape.kv_lora_rank + shape.qk_rope_head_dim)),
        ];
        let mut query_parts = vec![("q_b_proj", queries)];
        if let Some(index) = index {
            input_parts.push(("indexer.wk", Slice::all(index.size)));
            query_parts.push(("indexer.wq_b", Slice::all(index.heads * index.size)));
        }
        let fused = |parts: &[(&str, Slice)], input: Norm| {
            MatrixSpec::stacked(parts.iter().map(|(part, rows)| (name(part), rows.whole())), input.width)
                .with_input_norm(input.weight)
                .with_role(Role::AttentionInput)
                .sharded_by_rows(Slice::concat(parts.iter().map(|(_, rows)| rows)))
        };
        let mut query_latent = None;
        if shape.q_lora_rank > 0 {
            let norm = Norm::declare(builder, &name("q_a_layernorm"), shape.q_lora_rank, spec.epsilon);
            let q_b_proj = builder.weights.matrix(fused(&query_parts, norm));
            query_latent = Some(QueryLatent { norm, q_b_proj });
        }
        let kv_norm = Norm::declare(builder, &name("kv_a_layernorm"), shape.kv_lora_rank, spec.epsilon);
        let split = HeadSplit { heads: shape.heads, key_rows: shape.qk_nope_head_dim, value_rows: shape.v_head_dim };
        let kv_b_proj = MatrixSpec::split_by_heads(name("kv_b_proj"), split, shape.kv_lora_rank)
            .with_input_norm(kv_norm.weight)
            .sharded_by_rows(heads.times(split.key_rows + split.value_rows));
        let o_proj = MatrixSpec::single(name("o_proj"), norm.width, shape.heads * shape.v_head_dim);
        Self {
            norm,
            input_proj: builder.weights.matrix(fused(&input_parts, norm)),
            kv_norm,
            query_latent,
            indexer: index.map(|index| Indexer::declare(builder, &name("indexer"), norm.width, index)),
            kv_b_proj: builder.weights.matrix(kv_b_proj),
            o_proj: RowParallelLinear::declare(builder, o_proj, heads.times(shape.v_head_dim), summand),
            pool: builder.state.latent_pool(shape.cached_values()),
            spec: MlaSpec { shape: MlaShape { heads: heads.count(), ..shape }, ..spec },
        }
    }

    fn loaded<'a>(&'a self, pass: &Pass<'a>) -> MlaLayer<'a> {
        MlaLayer { shape: self.spec.shape, rope: &self.spec.rope, pool: &pass.state[self.pool] }
    }

    /// Records all that comes before attending: the projections, the KV cache write and the indexer.
    fn record_preparation(&self, pass: &mut Pass, residual: &Tensor, mode: AttentionMode) -> Result<Prepared> {
        let (shape, layer) = (self.spec.shape, self.loaded(pass));
        let input = &mut self.norm.of(pass.weights, residual);
        let latents = pass.project(&LATENTS, self.input_proj, input, Epilogue::Store)?;
        let kv_norm = self.kv_norm.loaded(pass.weights);
        let query_norm = self.query_latent.map(|latent| latent.norm.loaded(pass.weights));
        let normed_latent = kernels::mla_cache_write(&mut pass.recorder, &latents, layer, kv_norm, query_norm)?;
        let queries = match (normed_latent, self.query_latent) {
            (Some(latent), Some(QueryLatent { q_b_proj, .. })) => {
                pass.project(&QUERIES, q_b_proj, &mut MatmulInput::plain(&latent), Epilogue::Store)?
            }
            _ => latents.clone(),
        };

        let selection = match (&self.indexer, self.spec.sparsity) {
            (Some(indexer), _) if mode == AttentionMode::Causal => {
                let head_weights = &pass.recorder.concurrent_tensor(&INDEXER_HEAD_WEIGHTS, indexer.shape.heads)?;
                kernels::router_matmul(&mut pass.recorder, &pass.weights[indexer.weights_proj], input, head_weights)?;
                let inputs = IndexerInputs {
                    queries: Columns { tensor: &queries, first: shape.query_width() },
                    key: Columns { tensor: &latents, first: shape.rope_key_end() },
                    head_weights,
                    key_norm: &pass.weights[indexer.key_norm],
                    pool: &pass.state[indexer.pool],
                };
                Some(kernels::indexer(&mut pass.recorder, inputs, indexer.shape, &self.spec.rope)?)
            }
            (_, Sparsity::Indexed(IndexerShape { top_k, .. }) | Sparsity::Shared { top_k }) => {
                Some(Selection::latest(&mut pass.recorder, top_k)?)
            }
            (_, Sparsity::Dense) => None,
        };
        Ok(Prepared { queries, selection })
    }
}

impl Indexer {
    fn declare(builder: &mut ModelBuilder, module: &str, hidden_size: u32, shape: IndexerShape) -> Self {
        let key_norm = [
            builder.small_param(format!("{module}.k_norm.weight"), &[shape.size], UniformInit::NORM_WEIGHT),
            builder.bias(format!("{module}.k_norm.bias"), shape.size),
        ];
        let weights_proj = MatrixSpec::single(format!("{module}.weights_proj"), shape.heads, hidden_size).unquantised();
        Self {
            shape,
            weights_proj: builder.weights.matrix(weights_proj),
            key_norm: builder.table(key_norm, |parts| parts.concat()),
            pool: builder.state.indexer_pool(shape.size),
        }
    }
}

impl Layer for Mla {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()> {
        let Prepared { queries, selection } = self.record_preparation(pass, &hidden.residual, mode)?;
        let (layer, kv_b_proj) = (self.loaded(pass), &pass.weights[self.kv_b_proj]);
        let attended = kernels::mla_attention(
            &mut pass.recorder,
            &queries,
            layer,
            kv_b_proj,
            selection.as_ref(),
            mode.causality(),
        )?;
        self.o_proj.record(pass, &mut MatmulInput::plain(&attended), Epilogue::Add, &hidden.residual)
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        self.record_preparation(pass, &hidden.residual, AttentionMode::Causal).map(drop)
    }

    fn stage_inputs(&self, pass: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        match self.spec.sparsity {
            Sparsity::Shared { top_k } => Ok(vec![Selection::latest(&mut pass.recorder, top_k)?.into()]),
            Sparsity::Dense | Sparsity::Indexed(_) => Ok(Vec::new()),
        }
    }
}
