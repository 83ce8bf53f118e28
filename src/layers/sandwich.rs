//! Transformer blocks with sandwich norms: attention and the MLP each have an RMS norm before them and one after them.
//!
//! One dispatch normalises a sublayer's output, adds it to the residual, and applies the next sublayer's input norm. So
//! a block's last dispatch uses the next block's first norm, and the last block's uses the model's final norm. The
//! [`SandwichStack`] does that regrouping, so a family describes its blocks as its checkpoint does.

use super::shared_tensors::{BlendedHidden, TokenEmbedding};
use super::{
    AttentionMode, AttentionSpec, Block, FeedForward, FeedForwardSpec, GroupedAttention, HeadInput, Hidden, Layer,
    ModelBuilder, Norm, NormedHidden, Pass, SUBLAYER_OUTPUT, SmallParam, UniformInit,
};
use crate::Result;
use crate::kernels::{
    self, EmbeddingBlend, Epilogue, IntermediateTensor, MatmulInput, Matrix, NormOutputs, PostNormResidual,
    PostNormWeights, ResidualChange, Tensor,
};
use crate::weights::{MatrixId, TensorId, VectorId};

/// Describes `x += post_attention_norm(attention(input_norm(x)))` and then `x += post_mlp_norm(mlp(pre_mlp_norm(x)))`.
/// The strings are the names of modules.
pub struct SandwichBlockSpec {
    pub input_norm: String,
    pub attention_module: String,
    pub attention: AttentionSpec,
    /// If the values have an input of their own, it blends the layer's input with the token's embedding. This tensor is
    /// the logit of the input's share.
    pub value_blend_logit: String,
    pub post_attention_norm: String,
    pub pre_mlp_norm: String,
    pub mlp: FeedForwardSpec,
    pub post_mlp_norm: String,
}

/// Declares a model's blocks, one after the other.
pub struct SandwichStack {
    hidden_size: u32,
    epsilon: f32,
    embedding_scale: f32,
    layers: Vec<Block>,
    /// The latest block waits here until the norm that follows it is known.
    unfinished: Option<UnfinishedBlock>,
}

struct UnfinishedBlock {
    body: Body,
    post_mlp_norm: TensorId,
}

/// What follows a residual connection.
struct NextInput {
    norm: TensorId,
    /// The matrix that reads the norm's result. The LM head is not named here, because it gathers rows from f32.
    reader: Option<MatrixId>,
    blend: Option<Blend>,
}

#[derive(Clone, Copy)]
struct Blend {
    reader: MatrixId,
    logit: TensorId,
}

impl SandwichStack {
    /// The embeddings are multiplied by `embedding_scale` before the first block.
    pub fn new(hidden_size: u32, epsilon: f32, embedding_scale: f32) -> Self {
        Self { hidden_size, epsilon, embedding_scale, layers: Vec::new(), unfinished: None }
    }

    /// Declares the next block.
    pub fn push(&mut self, builder: &mut ModelBuilder, spec: SandwichBlockSpec) {
        let index = self.layers.len() + usize::from(self.unfinished.is_some());
        builder.enter_layer(index);
        let [input_norm, post_attention_norm, pre_mlp_norm, post_mlp_norm] =
            [&spec.input_norm, &spec.post_attention_norm, &spec.pre_mlp_norm, &spec.post_mlp_norm]
                .map(|module| Norm::declare_weight(builder, module, self.hidden_size));
        let attention = GroupedAttention::declare(
            builder,
            &spec.attention_module,
            self.hidden_size,
            Some(input_norm),
            spec.attention,
        );
        let blend = attention.v_proj.map(|reader| Blend {
            reader,
            logit: builder.weights.tensor(spec.value_blend_logit, &[1], UniformInit::around_zero(1.0)),
        });

        let next = NextInput { norm: input_norm, reader: Some(attention.qkv_proj), blend };
        let input = if index == 0 {
            BlockInput::Embedding { scale: self.embedding_scale, connection: self.connection(builder, None, next) }
        } else {
            // The previous block applies this block's input norm, so that weight goes to the previous block's device.
            builder.enter_layer(index - 1);
            self.finish_block(builder, next);
            builder.enter_layer(index);
            BlockInput::PreviousBlock { is_blended: blend.is_some() }
        };

        let mlp = spec.mlp.with_input_norm(pre_mlp_norm).declare(builder);
        let next = NextInput { norm: pre_mlp_norm, reader: Some(mlp.up), blend: None };
        let after_attention = self.connection(builder, Some(post_attention_norm), next);
        let body = Body { hidden_size: self.hidden_size, input, attention, after_attention, mlp };
        self.unfinished = Some(UnfinishedBlock { body, post_mlp_norm });
    }

    /// Declares the model's final norm, and returns the layers and what the LM head reads.
    pub fn finish(mut self, builder: &mut ModelBuilder, final_norm: &str) -> (Vec<Block>, HeadInput) {
        let norm = Norm::declare_weight(builder, final_norm, self.hidden_size);
        self.finish_block(builder, NextInput { norm, reader: None, blend: None });
        (self.layers, HeadInput::Normed { tensor: NormedHidden { width: self.hidden_size }, norm_weight: norm })
    }

    fn finish_block(&mut self, builder: &mut ModelBuilder, next: NextInput) {
        if let Some(UnfinishedBlock { body, post_mlp_norm }) = self.unfinished.take() {
            let after_mlp = self.connection(builder, Some(post_mlp_norm), next);
            self.layers.push(Block::single(SandwichBlock { body, after_mlp }));
        }
    }

    /// Declares one fused dispatch. The one before the first block has no output to normalise, and so no `post_norm`.
    fn connection(&self, builder: &mut ModelBuilder, post_norm: Option<TensorId>, next: NextInput) -> Connection {
        let parts = [
            post_norm.map_or(SmallParam::zeros(self.hidden_size), SmallParam::Stored),
            SmallParam::Stored(next.norm),
            next.blend.map_or(SmallParam::zeros(1), |blend| SmallParam::Stored(blend.logit)),
        ];
        let table = builder.table(parts, |[post_norm, next_norm, logit]| {
            PostNormWeights { post_norm, next_norm, blend_share: 1.0 / (1.0 + (-logit[0]).exp()) }.table()
        });
        let readers = next.reader.into_iter().chain(next.blend.map(|blend| blend.reader)).collect();
        Connection { table, epsilon: self.epsilon, readers, is_blended: next.blend.is_some() }
    }
}

/// `x += post_norm(output)`, fused with the next norm of `x`.
struct Connection {
    table: VectorId,
    epsilon: f32,
    readers: Vec<MatrixId>,
    is_blended: bool,
}

impl Connection {
    fn record(&self, pass: &mut Pass, change: ResidualChange, residual: &Tensor) -> Result<NormOutputs> {
        let width = residual.width;
        let normed = &NormedHidden { width }.tensor(pass)?;
        let mut blend = None;
        if self.is_blended {
            blend = Some((TokenEmbedding { width }.tensor(pass)?, BlendedHidden { width }.tensor(pass)?));
        }
        // Readers on the next device are not loaded here. They then get f32, which is what pipeline stages exchange.
        let readers: Option<Vec<&Matrix>> = self.readers.iter().map(|id| pass.weights.matrix(*id)).collect();
        let op = PostNormResidual {
            table: &pass.weights[self.table],
            epsilon: self.epsilon,
            change,
            residual,
            normed,
            blend: blend.as_ref().map(|(embedding, blended)| EmbeddingBlend { embedding, blended }),
            readers: &readers.unwrap_or_default(),
        };
        kernels::post_norm_residual(&mut pass.recorder, op)
    }
}

/// Where a block gets its normalised input from.
enum BlockInput {
    Embedding { scale: f32, connection: Connection },
    PreviousBlock { is_blended: bool },
}

/// All of a block but its last residual connection.
struct Body {
    hidden_size: u32,
    input: BlockInput,
    attention: GroupedAttention,
    after_attention: Connection,
    mlp: FeedForward,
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

struct SandwichBlock {
    body: Body,
    after_mlp: Connection,
}

impl Layer for SandwichBlock {
    fn record(&self, pass: &mut Pass, hidden: &mut Hidden, mode: AttentionMode) -> Result<()> {
        let body = &self.body;
        let output = &pass.recorder.tensor(&SUBLAYER_OUTPUT, body.hidden_size)?;
        let mut inputs = body.attention_inputs(pass, hidden)?;
        body.attention.record(pass, &mut inputs, mode.causality(), Epilogue::Store, output)?;

        let mut inputs = body.after_attention.record(pass, ResidualChange::AddNormed(output), &hidden.residual)?;
        body.mlp.record(pass, &mut inputs.normed, Epilogue::Store, output)?;
        hidden.normed = Some(self.after_mlp.record(pass, ResidualChange::AddNormed(output), &hidden.residual)?);
        Ok(())
    }

    fn record_cache_write(&self, pass: &mut Pass, hidden: &mut Hidden) -> Result<()> {
        let mut inputs = self.body.attention_inputs(pass, hidden)?;
        self.body.attention.record_cache_write(pass, &mut inputs)
    }

    fn stage_inputs(&self, pass: &mut Pass) -> Result<Vec<IntermediateTensor>> {
        let BlockInput::PreviousBlock { is_blended } = self.body.input else { return Ok(Vec::new()) };
        let width = self.body.hidden_size;
        let mut inputs = vec![NormedHidden { width }.tensor(pass)?.into()];
        if is_blended {
            inputs.push(BlendedHidden { width }.tensor(pass)?.into());
            inputs.push(TokenEmbedding { width }.tensor(pass)?.into());
        }
        Ok(inputs)
    }
}
