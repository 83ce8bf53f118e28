//! The parts of a BERT-style encoder, whose attention sees the whole text and whose norms follow the residual connections.

use super::{AttentionMode, FeedForward, GroupedAttention, Hidden, Layer, ModelBuilder, Pass, UniformInit};
use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::{self, Causality, Epilogue, IntermediateTensor, MatmulInput, Tensor};
use crate::weights::{MatrixId, VectorId};

/// A declared LayerNorm.
#[derive(Clone, Copy)]
pub struct LayerNorm {
    weight_and_bias: VectorId,
    epsilon: f32,
}

impl LayerNorm {
    pub fn declare(builder: &mut ModelBuilder, module: &str, width: u32, epsilon: f32) -> Self {
        let weight = builder.small_param(format!("{module}.weight"), &[width], UniformInit::NORM_WEIGHT);
        let bias = builder.bias(format!("{module}.bias"), width);
        Self { weight_and_bias: builder.table([weight, bias], kernels::layer_norm_table), epsilon }
    }

    fn record(self, pass: &mut Pass, values: &Tensor, reader: Option<MatrixId>) -> Result<MatmulInput> {
        let reader = reader.map(|matrix| &pass.weights[matrix]);
        kernels::layer_norm(&mut pass.recorder, values, &pass.weights[self.weight_and_bias], self.epsilon, reader)
    }
}

/// `x = norm(x + position_embeddings[position] + token_type_embeddings[type])`
pub struct EncoderEmbeddings {
    /// The position embeddings, followed by the token type embeddings.
    pub table: VectorId,
    pub positions: u32,
    pub token_types: u32,
    /// RoBERTa counts positions from one past this token's id, and gives the token itself its id as its position.
    pub padding_token: Option<u32>,
    pub norm: LayerNorm,
}

impl EncoderEmbeddings {
    /// Returns the longest text that has a position embedding for each token.
    pub fn max_context(&self) -> u32 {
        self.positions.saturating_sub(self.padding_token.map_or(0, |id| id.saturating_add(1)))
    }

    /// Returns each token's two rows of the table. The tokens from `second_type_from` on have the type 1, if there is one.
    pub fn table_rows(&self, ids: &[u32], second_type_from: usize) -> Vec<[u32; 2]> {
        let mut next_position = self.positions - self.max_context();
        let rows_of = |(index, id): (usize, &u32)| {
            let is_padding = self.padding_token == Some(*id);
            let position = if is_padding { *id } else { next_position };
            next_position += u32::from(!is_padding);
            [position, self.positions + u32::from(index >= second_type_from && self.token_types > 1)]
        };
        ids.iter().enumerate().map(rows_of).collect()
    }

    /// `table_rows` has the result of [`Self::table_rows`] for each row of the step.
    pub fn record(&self, pass: &mut Pass, table_rows: &Buffer, residual: &Tensor) -> Result<()> {
        kernels::add_table_rows(&mut pass.recorder, &pass.weights[self.table], table_rows, residual)?;
        self.norm.record(pass, residual, None).map(drop)
    }
}

/// `x = attention_norm(x + attention(x))`, and then `x = output_norm(x + mlp(x))`.
pub struct EncoderLayer {
    pub attention: GroupedAttention,
    pub attention_norm: LayerNorm,
    pub mlp: FeedForward,
    pub output_norm: LayerNorm,
}

impl Layer for EncoderLayer {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, _: AttentionMode) -> Result<()> {
        let residual = &hidden.residual;
        let inputs = &mut hidden.normed.take().unwrap_or_else(|| MatmulInput::plain(residual).into());
        self.attention.record(pass, inputs, Causality::NonCausal, Epilogue::Add, residual)?;
        let input = &mut self.attention_norm.record(pass, residual, Some(self.mlp.up))?;
        self.mlp.record(pass, input, Epilogue::Add, residual)?;
        // The next layer's projections have the shape of this one's.
        hidden.normed = Some(self.output_norm.record(pass, residual, Some(self.attention.qkv_proj))?.into());
        Ok(())
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        self.attention.record_cache_write(pass, &mut MatmulInput::plain(&hidden.residual).into())
    }

    fn stage_inputs(&self, _: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        Ok(Vec::new())
    }
}
