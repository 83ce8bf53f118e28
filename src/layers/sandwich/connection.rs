//! The one dispatch between two sublayers.

use crate::Result;
use crate::kernels::{
    self, EmbeddingBlend, Matrix, NormOutputs, PostNormResidual, PostNormWeights, ResidualChange, Tensor,
};
use crate::layers::shared_tensors::{BlendedHidden, TokenEmbedding};
use crate::layers::{ModelBuilder, NormedHidden, Pass, SmallParam};
use crate::weights::{MatrixId, TensorId, VectorId};

/// The weights with which a sublayer's output joins the residual stream.
#[derive(Clone, Copy)]
pub struct Update {
    pub post_norm: TensorId,
    /// The factor of the whole stream afterwards.
    pub scale: Option<TensorId>,
}

impl Update {
    pub fn unscaled(post_norm: TensorId) -> Self {
        Self { post_norm, scale: None }
    }
}

/// What follows a residual connection.
pub struct NextInput {
    /// Without a norm, the next sublayer reads the residual stream as it is.
    pub norm: Option<TensorId>,
    /// The matrix that reads the norm's result. The LM head is not named here, because it gathers rows from f32.
    pub reader: Option<MatrixId>,
    pub blend: Option<Blend>,
}

#[derive(Clone, Copy)]
pub struct Blend {
    pub reader: MatrixId,
    pub logit: TensorId,
}

/// `x += post_norm(output)`, fused with the next norm of `x`.
pub struct Connection {
    table: VectorId,
    epsilon: f32,
    readers: Vec<MatrixId>,
    is_scaled: bool,
    has_next_norm: bool,
    is_blended: bool,
}

impl Connection {
    /// The connection before the first block has no output to add, and so no `update`.
    pub fn declare(
        builder: &mut ModelBuilder,
        width: u32,
        epsilon: f32,
        update: Option<Update>,
        next: NextInput,
    ) -> Self {
        let scale = update.and_then(|update| update.scale);
        let ones = |length| SmallParam::Constant { length, value: 1.0 };
        let parts = [
            update.map_or(SmallParam::zeros(width), |update| SmallParam::Stored(update.post_norm)),
            next.norm.map_or(ones(width), SmallParam::Stored),
            next.blend.map_or(SmallParam::zeros(1), |blend| SmallParam::Stored(blend.logit)),
            scale.map_or(ones(1), SmallParam::Stored),
        ];
        let table = builder.table(parts, |[post_norm, next_norm, logit, scale]| {
            let blend_share = 1.0 / (1.0 + (-logit[0]).exp());
            PostNormWeights { post_norm, next_norm, blend_share, residual_scale: scale[0] }.table()
        });
        Self {
            table,
            epsilon,
            readers: next.reader.into_iter().chain(next.blend.map(|blend| blend.reader)).collect(),
            is_scaled: scale.is_some(),
            has_next_norm: next.norm.is_some(),
            is_blended: next.blend.is_some(),
        }
    }

    pub fn record(&self, pass: &mut Pass, change: ResidualChange, residual: &Tensor) -> Result<NormOutputs> {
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
            is_scaled: self.is_scaled,
            has_next_norm: self.has_next_norm,
            residual,
            normed,
            blend: blend.as_ref().map(|(embedding, blended)| EmbeddingBlend { embedding, blended }),
            readers: &readers.unwrap_or_default(),
        };
        kernels::post_norm_residual(&mut pass.recorder, op)
    }
}
