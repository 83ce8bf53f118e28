//! Multi-head latent attention, dense or sparse. Only a latent and one rotary key are cached for each token.

use std::sync::OnceLock;

use super::{Blueprint, Layer, Norm, Pass, PoolId, Small};
use crate::Result;
use crate::kernels::{
    Crossing, Epilogue, HeadMatrices, INDEX_SCORE_BYTES, IndexInputs, IndexShape, LatentShape, Latents, MAX_ROWS,
    Operand, Rope, Tensor,
};
use crate::weights::{HeadSplit, MatrixId, MatrixSpec, VectorId};

#[derive(Clone)]
pub struct LatentSpec {
    pub shape: LatentShape,
    pub rope: Rope,
    /// Of the latents' norms.
    pub epsilon: f32,
    pub sparsity: Sparsity,
}

#[derive(Clone, Copy, Debug)]
pub enum Sparsity {
    Dense,
    /// The layer has an indexer, which needs the queries' latent.
    Indexed(IndexShape),
    /// It attends to what the last indexer chose.
    Shared {
        top_k: u32,
    },
}

struct Indexer {
    weights: MatrixId,
    key_norm: VectorId,
    pool: PoolId,
}

/// `x += o_proj(attention(norm(x)))`
pub struct LatentAttention {
    norm: Norm,
    spec: LatentSpec,
    /// Gives `[queries or their latent | latent | rotary key | index key]`.
    fused: MatrixId,
    latent_norm: Norm,
    /// If the queries have a latent: its norm, and what makes `[queries | index queries]` of it.
    queries: Option<(Norm, MatrixId)>,
    indexer: Option<Indexer>,
    expansion: MatrixId,
    /// Made from `expansion` when the first plan is recorded.
    head_matrices: OnceLock<HeadMatrices>,
    output: MatrixId,
    pool: PoolId,
}

impl LatentAttention {
    pub fn declare(blueprint: &mut Blueprint, module: &str, norm: Norm, spec: LatentSpec) -> Self {
        let shape = spec.shape;
        let name = |part: &str| format!("{module}.{part}");
        let index = if let Sparsity::Indexed(index) = spec.sparsity { Some(index) } else { None };
        let first = (name(if shape.query_rank > 0 { "q_a_proj" } else { "q_proj" }), shape.latent_start());
        let parts = [first, (name("kv_a_proj_with_mqa"), shape.latent + shape.rotary)];
        let fused =
            MatrixSpec::stacked(parts.into_iter().chain(index.map(|it| (name("indexer.wk"), it.size))), norm.width);
        let queries = (shape.query_rank > 0).then(|| {
            let norm = Norm::declare(blueprint, &name("q_a_layernorm"), shape.query_rank, spec.epsilon);
            let parts = [
                Some((name("q_b_proj"), shape.query_width())),
                index.map(|it| (name("indexer.wq_b"), it.heads * it.size)),
            ];
            (
                norm,
                blueprint
                    .weights
                    .matrix(MatrixSpec::stacked(parts.into_iter().flatten(), norm.width).fed_by(norm.gain)),
            )
        });
        let latent_norm = Norm::declare(blueprint, &name("kv_a_layernorm"), shape.latent, spec.epsilon);
        let split = HeadSplit { heads: shape.heads, key_rows: shape.plain, value_rows: shape.value };
        let expansion = MatrixSpec::split_by_heads(name("kv_b_proj"), split, shape.latent);
        let [heads, plain, latent, value] = [shape.heads, shape.plain, shape.latent, shape.value].map(u64::from);
        blueprint.note_own_copy(heads * latent * (plain + value));
        blueprint.note_scratch("latent queries", 6 * MAX_ROWS as u64 * heads * (plain + 2 * latent));
        Self {
            norm,
            fused: blueprint.weights.matrix(fused.fed_by(norm.gain)),
            latent_norm,
            queries,
            indexer: index.map(|index| Indexer::declare(blueprint, &name("indexer"), norm.width, index)),
            expansion: blueprint.weights.matrix(expansion.fed_by(latent_norm.gain)),
            head_matrices: OnceLock::new(),
            output: blueprint.weights.matrix(MatrixSpec::single(name("o_proj"), norm.width, shape.heads * shape.value)),
            pool: blueprint.state.pool(shape.cached_values()),
            spec,
        }
    }

    /// All that comes before attending: it fills the cache and the selection, too.
    fn record_queries(&self, pass: &mut Pass, stream: &Tensor) -> Result<Tensor> {
        let LatentSpec { shape, ref rope, sparsity, .. } = self.spec;
        let layer = Latents { shape, rope, pool: &pass.state[self.pool] };
        let input = &mut self.norm.of(pass.weights, stream);
        let fused = pass.project("fused latents", self.fused, input, Epilogue::Store)?;
        let query_norm = self.queries.map(|(norm, _)| norm.loaded(pass.weights));
        let query_latent =
            pass.kernels.place_latent(&fused, layer, self.latent_norm.loaded(pass.weights), query_norm)?;
        let queries = match query_latent.zip(self.queries) {
            Some((latent, (_, up))) => pass.project("queries", up, &mut Operand::plain(&latent), Epilogue::Store)?,
            None => fused.clone(),
        };

        // Rows that see no further than an earlier one keep its selection.
        if let (Some(indexer), Sparsity::Indexed(index), false) = (&self.indexer, sparsity, pass.kernels.to_horizon) {
            let weights = &pass.kernels.side_tensor("index weights", index.heads)?;
            pass.kernels.router_product(&pass.weights[indexer.weights], input, weights)?;
            let inputs = IndexInputs {
                queries: (&queries, shape.query_width()),
                key: (&fused, shape.latent_start() + shape.latent + shape.rotary),
                weights,
                table: &pass.weights[indexer.key_norm],
                pool: &pass.state[indexer.pool],
            };
            pass.kernels.index(inputs, index, rope)?;
        }
        Ok(queries)
    }

    fn head_matrices(&self, pass: &Pass) -> Result<&HeadMatrices> {
        if let Some(matrices) = self.head_matrices.get() {
            return Ok(matrices);
        }
        let matrices = pass.kernels.unfold_heads(&pass.weights[self.expansion], self.spec.shape)?;
        Ok(self.head_matrices.get_or_init(|| matrices))
    }
}

impl Indexer {
    fn declare(blueprint: &mut Blueprint, module: &str, width: u32, shape: IndexShape) -> Self {
        let key_norm: [Small; 2] = [
            blueprint.small(format!("{module}.k_norm.weight"), &[shape.size], [0.8, 1.2]),
            blueprint.bias(true, format!("{module}.k_norm.bias"), shape.size),
        ];
        blueprint.note_scratch("index", INDEX_SCORE_BYTES + 4 * MAX_ROWS as u64 * u64::from(shape.top_k));
        Self {
            weights: blueprint
                .weights
                .matrix(MatrixSpec::single(format!("{module}.weights_proj"), shape.heads, width).unquantised()),
            key_norm: blueprint.table(key_norm, |parts| parts.concat()),
            pool: blueprint.state.pool(shape.size),
        }
    }
}

impl Layer for LatentAttention {
    fn record(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        let LatentSpec { shape, ref rope, sparsity, .. } = self.spec;
        let layer = Latents { shape, rope, pool: &pass.state[self.pool] };
        let queries = self.record_queries(pass, stream)?;
        let selection = match sparsity {
            Sparsity::Dense => None,
            Sparsity::Indexed(IndexShape { top_k, .. }) | Sparsity::Shared { top_k } => {
                Some(pass.kernels.selection(top_k)?)
            }
        };
        let matrices = self.head_matrices(pass)?;
        let attended = pass.kernels.attend_latent(&queries, layer, matrices, selection.as_ref())?;
        pass.add_product(self.output, &attended, stream)
    }

    fn crossings(&self, pass: &mut Pass, _: &Tensor) -> Result<Vec<Crossing>> {
        let Sparsity::Shared { top_k } = self.spec.sparsity else { return Ok(Vec::new()) };
        Ok(vec![pass.kernels.selection(top_k)?.into()])
    }

    fn record_cache(&self, pass: &mut Pass, stream: &Tensor) -> Result<()> {
        self.record_queries(pass, stream).map(drop)
    }
}
