//! A pooling model, which makes one vector or one score of a whole text: an embedding model or a cross-encoder.

use super::{Block, EncoderEmbeddings, Norm, Pass};
use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::{self, Epilogue, MatmulInput, PoolerActivation, PoolingMode, RowCopy, Scratch, Tensor};
use crate::weights::MatrixId;

static NORMED: Scratch = Scratch::new("final hidden states");
static CLASSIFIER_HIDDEN: Scratch = Scratch::new("classifier activations");

/// A declared pooling model. Its layers keep nothing but keys and values, which are of one shape in all of them.
pub struct PoolingModel {
    pub family: &'static str,
    /// The longest text that the model has positions for, in tokens.
    pub max_context: u32,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub embedding: MatrixId,
    pub layers: Vec<Block>,
    pub backbone: Backbone,
    pub pooler: Pooler,
    /// A cross-encoder has this between its pooling and its activation.
    pub classifier: Option<Classifier>,
}

/// What stands around the layers.
pub enum Backbone {
    /// Attention sees the whole text, and these embeddings are added before the first layer.
    Encoder(EncoderEmbeddings),
    /// Attention is causal, and this norm follows the last layer.
    Decoder(Norm),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pooler {
    pub mode: PoolingMode,
    /// Whether the tokens of an instruction before the text are pooled too.
    pub includes_prompt: bool,
    pub activation: Option<PoolerActivation>,
}

/// `score = output(tanh(dense(x)))`
pub struct Classifier {
    pub dense: MatrixId,
    pub output: MatrixId,
}

impl PoolingModel {
    /// Returns the number of values in one text's result.
    pub fn output_width(&self) -> u32 {
        if self.classifier.is_some() { 1 } else { self.hidden_size }
    }

    /// Records the pooling of the step's spans. `params` has their [`PoolingParams`](kernels::PoolingParams).
    pub fn record_pooling(&self, pass: &mut Pass, params: &Buffer, residual: &Tensor, pooled: &Tensor) -> Result<()> {
        let mut hidden = residual.clone();
        if let Backbone::Decoder(norm) = &self.backbone {
            hidden = pass.recorder.tensor(&NORMED, residual.width)?;
            let copy = RowCopy { norm: Some(norm.loaded(pass.weights)), ..RowCopy::default() };
            kernels::copy_rows(&mut pass.recorder, residual, copy, &hidden)?;
        }
        kernels::pool(&mut pass.recorder, self.pooler.mode, params, &hidden, pooled)
    }

    /// Records all that follows the pooling, in a plan with a row for each span. Without a classifier, `output` must be
    /// `pooled` itself.
    pub fn record_head(&self, pass: &mut Pass, params: &Buffer, pooled: &Tensor, output: &Tensor) -> Result<()> {
        if let Some(Classifier { dense, output: last }) = self.classifier {
            // A soft cap at 1 is tanh.
            let input = &mut MatmulInput::plain(pooled);
            let hidden = pass.project(&CLASSIFIER_HIDDEN, dense, input, Epilogue::SoftCap(1.0))?;
            pass.matmul(last, &mut MatmulInput::plain(&hidden), Epilogue::Store, output)?;
        }
        match self.pooler.activation {
            Some(activation) => kernels::pooler_activation(&mut pass.recorder, activation, params, output),
            None => Ok(()),
        }
    }
}
