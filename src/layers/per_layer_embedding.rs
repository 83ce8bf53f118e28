//! Per-layer embeddings: each token brings a small vector for every layer, which that layer gates with its residual
//! stream and adds to it.

use std::f32::consts::FRAC_1_SQRT_2;

use super::shared_tensors::PerLayerInputs;
use super::tensor_parallel::VocabShard;
use super::{ModelBuilder, Norm, Pass};
use crate::Result;
use crate::kernels::{self, Epilogue, Gating, MatmulInput, Sampler, Scratch, Tensor};
use crate::weights::{MatrixId, MatrixSpec, Role};

static PROJECTED: Scratch = Scratch::new("projected embeddings");
static GATES: Scratch = Scratch::new("per-layer input gates");

/// The shape of the per-layer inputs.
#[derive(Clone, Copy, Debug)]
pub struct PerLayerShape {
    pub layers: u32,
    /// The width of one layer's input, which is a multiple of 4.
    pub width: u32,
}

impl PerLayerShape {
    pub(super) fn inputs(self) -> PerLayerInputs {
        PerLayerInputs { width: self.layers * self.width }
    }
}

/// The settings of a [`PerLayerEmbedding`]. The strings are the names of modules.
pub struct PerLayerEmbeddingSpec {
    pub shape: PerLayerShape,
    pub table: &'static str,
    pub table_rows: u32,
    pub projection: &'static str,
    pub norm: &'static str,
    pub epsilon: f32,
}

/// Makes every layer's input: `(norm(projection(embedding)) + table[token] · sqrt(width)) / sqrt(2)`, slice by slice.
pub struct PerLayerEmbedding {
    shape: PerLayerShape,
    table: MatrixId,
    vocabulary: VocabShard,
    projection: MatrixId,
    norm: Norm,
}

impl PerLayerEmbedding {
    /// The weights belong to the first layer.
    pub fn declare(builder: &mut ModelBuilder, hidden_size: u32, spec: PerLayerEmbeddingSpec) -> Self {
        let PerLayerEmbeddingSpec { shape, table, table_rows, projection, norm, epsilon } = spec;
        let width = shape.inputs().width;
        builder.enter_layer(0);
        let table = MatrixSpec::single(table.into(), table_rows, width).with_role(Role::Lookup).with_lora_name(None);
        let vocabulary = VocabShard { rank: builder.rank, vocab_size: table_rows };
        Self {
            shape,
            table: builder.weights.matrix(vocabulary.shard(table)),
            vocabulary,
            // This small matrix feeds every layer.
            projection: builder.weights.matrix(MatrixSpec::single(projection.into(), width, hidden_size).unquantised()),
            norm: Norm::declare(builder, norm, shape.width, epsilon),
        }
    }

    /// `embeddings` has the rows of the model's own embedding table, before any scaling.
    pub(super) fn record(&self, pass: &mut Pass, sampler: &Sampler, embeddings: &Tensor) -> Result<()> {
        let inputs = &self.shape.inputs().tensor(pass)?;
        self.vocabulary.record_look_up(pass, self.table, sampler, inputs)?;
        let projected =
            &pass.project(&PROJECTED, self.projection, &mut MatmulInput::plain(embeddings), Epilogue::Store)?;
        let (norm, width) = (self.norm.loaded(pass.weights), self.shape.width);
        let factors = [FRAC_1_SQRT_2, FRAC_1_SQRT_2 * (width as f32).sqrt()];
        kernels::add_normed_slices(&mut pass.recorder, projected, norm, width, factors, inputs)
    }
}

/// The settings of one layer's use of its input. The strings are the names of modules.
pub struct PerLayerInputSpec {
    pub shape: PerLayerShape,
    pub gate: String,
    pub projection: String,
    pub post_norm: String,
}

/// `projection(gelu(gate(x)) ⊙ the layer's input)`
pub(super) struct PerLayerInput {
    pub shape: PerLayerShape,
    pub gate: MatrixId,
    projection: MatrixId,
    layer: u32,
}

impl PerLayerInput {
    pub fn declare(builder: &mut ModelBuilder, hidden_size: u32, layer: usize, spec: PerLayerInputSpec) -> Self {
        let PerLayerInputSpec { shape, gate, projection, .. } = spec;
        Self {
            shape,
            gate: builder.weights.matrix(MatrixSpec::single(gate, shape.width, hidden_size)),
            projection: builder.weights.matrix(MatrixSpec::single(projection, hidden_size, shape.width)),
            layer: layer as u32,
        }
    }

    pub fn record(&self, pass: &mut Pass, residual: &mut MatmulInput, output: &Tensor) -> Result<()> {
        let gates = &pass.project(&GATES, self.gate, residual, Epilogue::Store)?;
        let gating = Gating::Gelu { first_column: self.layer * self.shape.width };
        let gated = &mut MatmulInput::plain(gates).gated(&self.shape.inputs().tensor(pass)?, gating);
        pass.matmul(self.projection, gated, Epilogue::Store, output)
    }
}
