//! A model as the engine sees it: an embedding, layers that change the residual stream, and an LM head.

use std::ops::Range;

use super::tensor_parallel::VocabShard;
use super::{
    AttentionMode, AuxHiddenStates, Block, Hidden, Layer, ModelBuilder, Norm, NormedHidden, Pass, PerLayerEmbedding,
    Rank,
};
use crate::Result;
use crate::kernels::{
    self, Bucket, Epilogue, IntermediateTensor, MatmulInput, RowCopy, RowMapping, Sampler, Scratch, Tensor,
};
use crate::weights::{MatrixId, MatrixSpec, Role, TensorId};

static OUTPUT_RESIDUAL: Scratch = Scratch::new("the residual stream of the outputs");

/// What the LM head reads.
pub enum HeadInput {
    /// The head reads the residual stream through this final norm.
    FinalNorm(Norm),
    /// The last layer has applied the final norm already, and left the result in `tensor`.
    Normed { tensor: NormedHidden, norm_weight: TensorId },
}

/// The settings of a model's embedding and LM head.
pub struct EmbeddingAndHeadSpec {
    /// The name of the embedding's module.
    pub embedding: &'static str,
    pub vocab_size: u32,
    pub input: HeadInput,
    /// A tied head is the embedding, whether or not the checkpoint also has a copy of it.
    pub tied: bool,
    /// Whether the head has a bias.
    pub bias: bool,
}

/// The two ends of a model, where tokens become vectors and vectors become logits.
pub struct EmbeddingAndHead {
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub embedding: MatrixId,
    input: HeadInput,
    pub head: MatrixId,
    pub vocabulary: VocabShard,
    /// This is false on a later rank of tensor parallelism if the first has the whole head.
    makes_logits: bool,
    /// A model with these reads the tokens themselves, so it cannot start from embeddings.
    pub per_layer: Option<PerLayerEmbedding>,
    /// The logits are soft-capped at this magnitude.
    pub logit_cap: Option<f32>,
}

impl EmbeddingAndHead {
    /// The head belongs to the layer that the builder is in, which must be the last.
    pub fn declare(builder: &mut ModelBuilder, hidden_size: u32, spec: EmbeddingAndHeadSpec) -> Self {
        let EmbeddingAndHeadSpec { embedding, vocab_size, input, tied, bias } = spec;
        let norm_weight = match input {
            HeadInput::FinalNorm(norm) => norm.weight,
            HeadInput::Normed { norm_weight, .. } => norm_weight,
        };
        let rank = if builder.keeps_vocabulary_whole { Rank::default() } else { builder.rank };
        let (vocabulary, makes_logits) = (VocabShard { rank, vocab_size }, builder.rank.is_first() || !rank.is_alone());
        let table = |module: &str| vocabulary.shard(MatrixSpec::single(module.into(), vocab_size, hidden_size));
        let head = table(if tied { embedding } else { "lm_head" })
            .with_input_norm(norm_weight)
            .with_role(if tied { Role::TiedHead } else { Role::Head })
            .with_lora_name(Some("lm_head"));
        let head = builder.weights.matrix(if bias { head.with_bias_from("lm_head".into()) } else { head });
        let embedding = if tied {
            builder.weights.skip(|name| name == "lm_head.weight");
            head
        } else {
            builder.weights.matrix(table(embedding).with_lora_name(None))
        };
        if !makes_logits {
            builder.weights.leave_unloaded(head);
        }
        builder.weights.set_readers(embedding, [0, if tied && makes_logits { builder.weights.layer } else { 0 }]);
        Self {
            vocab_size,
            hidden_size,
            embedding,
            input,
            head,
            vocabulary,
            makes_logits,
            per_layer: None,
            logit_cap: None,
        }
    }

    fn record_logits(&self, pass: &mut Pass, mut input: MatmulInput, logits: &Tensor) -> Result<()> {
        if !self.makes_logits {
            return Ok(());
        }
        pass.matmul(self.head, &mut input, self.logit_cap.map_or(Epilogue::Store, Epilogue::SoftCap), logits)
    }

    /// Has the embedding loaded on the last device too, for a draft, which runs beside the head.
    pub fn lend_embedding(&self, builder: &mut ModelBuilder) {
        builder.weights.set_readers(self.embedding, [0, builder.weights.layer]);
    }

    /// Returns the final norm, unless the last layer applies it.
    pub fn final_norm(&self) -> Option<Norm> {
        if let HeadInput::FinalNorm(norm) = self.input { Some(norm) } else { None }
    }
}

/// A declared model. It holds the ids of its weights and state, and none of their memory.
pub struct Model {
    pub family: &'static str,
    /// The longest sequence that the model was trained for.
    pub max_context: u32,
    pub embedding_and_head: EmbeddingAndHead,
    /// The layers are numbered as the config numbers them.
    pub layers: Vec<Block>,
}

/// The layers that one plan runs.
pub struct LayerRange<'a> {
    pub layers: Range<usize>,
    /// The inputs of these layers are kept for a draft, as its [`AuxHiddenStates`].
    pub aux_layers: &'a [usize],
    /// Whether the model's last MLP is left to [`Model::record_last_mlp_and_head`], which runs it on the outputs alone.
    pub defers_last_mlp: bool,
}

impl Model {
    /// Records a range of layers. If it is the first, it starts from the step's tokens, and else from the
    /// [`stage_inputs`](Self::stage_inputs).
    pub fn record_layers(
        &self,
        pass: &mut Pass,
        sampler: &Sampler,
        residual: &Tensor,
        range: LayerRange,
    ) -> Result<()> {
        let LayerRange { layers, aux_layers, defers_last_mlp } = range;
        if layers.start == 0 {
            let EmbeddingAndHead { embedding, vocabulary, per_layer, .. } = &self.embedding_and_head;
            vocabulary.record_look_up(pass, *embedding, sampler, residual)?;
            if let Some(per_layer) = per_layer {
                per_layer.record(pass, sampler, residual)?;
            }
            keep_aux_hidden_state(pass, residual, aux_layers, 0)?;
        }
        let hidden = &mut Hidden::new(residual);
        for index in layers {
            let block = &self.layers[index];
            if defers_last_mlp && index + 1 == self.layers.len() && self.deferrable_mlp().is_some() {
                block.mixer.record(pass, hidden, AttentionMode::Causal)?;
            } else {
                block.record(pass, hidden, AttentionMode::Causal)?;
            }
            keep_aux_hidden_state(pass, residual, aux_layers, index + 1)?;
        }
        Ok(())
    }

    /// Returns what the layers from `layer` on need of those before it, in the order in which stages send it.
    pub fn stage_inputs(
        &self,
        pass: &mut Pass,
        residual: &Tensor,
        layer: usize,
        aux_layers: &[usize],
    ) -> Result<Vec<IntermediateTensor>> {
        let mut inputs = vec![residual.clone().into()];
        if layer > 0 && layer < self.layers.len() {
            inputs.extend(self.layers[layer].stage_inputs(pass)?);
            if aux_layers.iter().any(|aux_layer| *aux_layer <= layer) {
                inputs.push(AuxHiddenStates::of(aux_layers, residual.width).tensor(pass)?.into());
            }
        }
        Ok(inputs)
    }

    /// Records the logits of the step's outputs, for this rank's tokens.
    pub fn record_head(&self, pass: &mut Pass, residual: &Tensor, logits: &Tensor) -> Result<()> {
        let input = match self.embedding_and_head.input {
            HeadInput::FinalNorm(norm) => norm.of(pass.weights, residual),
            HeadInput::Normed { tensor, .. } => MatmulInput::plain(&tensor.tensor(pass)?),
        };
        self.embedding_and_head.record_logits(pass, input.at_outputs(), logits)
    }

    /// Records the logits after layers that deferred the last MLP. The plan's bucket must be a small one.
    pub fn record_last_mlp_and_head(&self, pass: &mut Pass, residual: &Tensor, logits: &Tensor) -> Result<()> {
        let Some((mlp, final_norm)) = self.deferrable_mlp() else {
            return self.record_head(pass, residual, logits);
        };
        let outputs = &pass.recorder.tensor_with_rows(&OUTPUT_RESIDUAL, Bucket::MAX_SMALL as usize, residual.width)?;
        let gather = RowCopy { rows: RowMapping::FromOutputs, ..RowCopy::default() };
        kernels::copy_rows(&mut pass.recorder, residual, gather, outputs)?;
        mlp.record(pass, &mut Hidden::new(outputs), AttentionMode::Causal)?;
        let input = final_norm.of(pass.weights, outputs);
        self.embedding_and_head.record_logits(pass, input, logits)
    }

    /// Returns the last block's MLP and the final norm, if that block has a separate MLP and leaves the norm to the
    /// head.
    fn deferrable_mlp(&self) -> Option<(&dyn Layer, Norm)> {
        Some((self.layers.last()?.feed_forward.as_deref()?, self.embedding_and_head.final_norm()?))
    }
}

/// Copies the residual stream, as the input of `layer`, to each place that it has among the aux hidden states.
fn keep_aux_hidden_state(pass: &mut Pass, residual: &Tensor, aux_layers: &[usize], layer: usize) -> Result<()> {
    for (place, aux_layer) in aux_layers.iter().enumerate() {
        if *aux_layer == layer {
            let aux = AuxHiddenStates::of(aux_layers, residual.width).tensor(pass)?;
            let copy = RowCopy { first_column: place as u32 * residual.width, ..RowCopy::default() };
            kernels::copy_rows(&mut pass.recorder, residual, copy, &aux)?;
        }
    }
    Ok(())
}
