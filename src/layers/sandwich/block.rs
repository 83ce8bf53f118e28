//! One declared block, and the order of its dispatches.

use super::connection::Connection;
use super::experts::ParallelExperts;
use crate::Result;
use crate::kernels::{Epilogue, ExpertBranch, IntermediateTensor, MatmulInput, NormOutputs, ResidualChange};
use crate::layers::attention::SharedKv;
use crate::layers::per_layer_embedding::PerLayerInput;
use crate::layers::shared_tensors::{BlendedHidden, TokenEmbedding};
use crate::layers::{AttentionMode, FeedForward, GroupedAttention, Hidden, Layer, NormedHidden, Pass, SUBLAYER_OUTPUT};

/// Where a block gets its normalised input from.
pub(super) enum BlockInput {
    Embedding { scale: f32, connection: Connection },
    PreviousBlock { is_blended: bool },
}

/// All of a block but its last residual connection.
pub(super) struct Body {
    pub hidden_size: u32,
    pub input: BlockInput,
    /// The keys and values of earlier blocks that this block or a later one attends to.
    pub earlier_kv: Vec<SharedKv>,
    pub attention: GroupedAttention,
    pub after_attention: Connection,
    pub mlp: FeedForward,
    pub experts: Option<ParallelExperts>,
    /// The third sublayer, with the connection between the MLP and it.
    pub per_layer_input: Option<(Connection, PerLayerInput)>,
}

impl Body {
    fn attention_inputs(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<NormOutputs> {
        let is_blended = match &self.input {
            BlockInput::Embedding { scale, connection } => {
                return connection.record(pass, ResidualChange::Scale(*scale), &hidden.residual);
            }
            BlockInput::PreviousBlock { is_blended } => *is_blended,
        };
        if let Some(inputs) = hidden.normed.take() {
            return Ok(inputs);
        }
        // The previous block is on another device, which has sent its results as f32.
        let width = self.hidden_size;
        let mut inputs = NormOutputs::from(MatmulInput::plain(&NormedHidden { width }.tensor(pass)?));
        if is_blended {
            inputs.blended = Some(MatmulInput::plain(&BlendedHidden { width }.tensor(pass)?));
        }
        Ok(inputs)
    }
}

pub(super) struct SandwichBlock {
    pub body: Body,
    pub last_connection: Connection,
}

impl Layer for SandwichBlock {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()> {
        let body = &self.body;
        let output = &pass.recorder.tensor(&SUBLAYER_OUTPUT, body.hidden_size)?;
        let mut inputs = body.attention_inputs(pass, hidden)?;
        body.attention.record(pass, &mut inputs, mode.causality(), Epilogue::Store, output)?;

        let residual = &hidden.residual;
        let mut inputs = body.after_attention.record(pass, ResidualChange::AddNormed(output), residual)?;
        let after_mlp = body.per_layer_input.as_ref().map_or(&self.last_connection, |(connection, _)| connection);
        inputs = if let Some(experts) = &body.experts {
            let sparse = &experts.record(pass, residual)?;
            let dense = &body.mlp.record_concurrently(pass, &mut inputs.normed)?;
            body.mlp.summand.record_all_reduce(pass, dense);
            let branch = ExpertBranch { output: sparse, norms: &pass.weights[experts.post_norms] };
            after_mlp.record(pass, ResidualChange::AddBranches(dense, branch), residual)?
        } else {
            body.mlp.record(pass, &mut inputs.normed, Epilogue::Store, output)?;
            after_mlp.record(pass, ResidualChange::AddNormed(output), residual)?
        };
        if let Some((_, sublayer)) = &body.per_layer_input {
            sublayer.record(pass, &mut inputs.normed, output)?;
            inputs = self.last_connection.record(pass, ResidualChange::AddNormed(output), residual)?;
        }
        hidden.normed = Some(inputs);
        Ok(())
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        let mut inputs = self.body.attention_inputs(pass, hidden)?;
        self.body.attention.record_cache_write(pass, &mut inputs)
    }

    fn stage_inputs(&self, pass: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        let body = &self.body;
        let BlockInput::PreviousBlock { is_blended } = body.input else { return Ok(Vec::new()) };
        let width = body.hidden_size;
        let mut inputs = vec![NormedHidden { width }.tensor(pass)?.into()];
        if is_blended {
            inputs.push(BlendedHidden { width }.tensor(pass)?.into());
            inputs.push(TokenEmbedding { width }.tensor(pass)?.into());
        }
        if let Some((_, sublayer)) = &body.per_layer_input {
            inputs.push(sublayer.shape.inputs().tensor(pass)?.into());
        }
        for shared in &body.earlier_kv {
            inputs.push(shared.projections(pass)?.into());
        }
        Ok(inputs)
    }
}
