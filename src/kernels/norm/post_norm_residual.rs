//! A residual connection between two RMS norms, fused with the quantisation of the next matmuls' inputs.

use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::grid::per_row;
use crate::kernels::matmul::{Encoded, Encoding, preferred_encoding};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::util::padded;
use crate::kernels::{BLOCK, MatmulInput, Matrix, PlanConfig, Recorder, SublayerOutput, Tensor};

/// The small weights of [`post_norm_residual`].
pub struct PostNormWeights {
    /// The weight of the norm of the sublayer's output.
    pub post_norm: Vec<f32>,
    /// The weight of the norm of the next sublayer's input.
    pub next_norm: Vec<f32>,
    /// The share of the normalised residual in its blend with the embedding.
    pub blend_share: f32,
    /// The factor of the whole residual after the output has been added, where the operation [has one](PostNormResidual).
    pub residual_scale: f32,
}

impl PostNormWeights {
    /// Lays the weights out as the shader's `table`.
    pub fn table(self) -> Vec<f32> {
        let stride = self.next_norm.len().next_multiple_of(BLOCK as usize);
        [padded(self.post_norm, stride), padded(self.next_norm, stride), vec![self.blend_share, self.residual_scale]]
            .concat()
    }
}

/// What happens to the residual before it is normalised.
#[derive(Clone, Copy)]
pub enum ResidualChange<'a> {
    /// At the start of a model, the residual is scaled, and kept as the embedding that later layers blend with.
    Scale(f32),
    /// A sublayer's output is normalised and added.
    AddNormed(&'a Tensor),
    /// The outputs of an MLP and of a mixture of experts are each normalised. Their sum is normalised again, and added.
    AddBranches(&'a Tensor, ExpertBranch<'a>),
}

/// The experts' side of [`ResidualChange::AddBranches`].
#[derive(Clone, Copy)]
pub struct ExpertBranch<'a> {
    /// Unless the experts' outputs have been combined, that is a part of the dispatch.
    pub output: &'a SublayerOutput,
    /// The weights of the two norms, as [`table`](Self::table) lays them out.
    pub norms: &'a Buffer,
}

impl ExpertBranch<'_> {
    /// Takes the weight of the MLP's norm, and that of the experts' norm.
    pub fn table(norms: [Vec<f32>; 2]) -> Vec<f32> {
        let stride = norms[0].len().next_multiple_of(BLOCK as usize);
        norms.map(|weight| padded(weight, stride)).concat()
    }
}

/// The tensors of a second output, which blends the normalised residual with the token's embedding.
#[derive(Clone, Copy)]
pub struct EmbeddingBlend<'a> {
    pub embedding: &'a Tensor,
    pub blended: &'a Tensor,
}

/// The arguments of [`post_norm_residual`].
pub struct PostNormResidual<'a> {
    pub table: &'a Buffer,
    pub epsilon: f32,
    pub change: ResidualChange<'a>,
    /// Whether the changed residual is multiplied by the table's `residual_scale`.
    pub is_scaled: bool,
    /// Without this, `normed` is the residual times the next norm's weight.
    pub has_next_norm: bool,
    pub residual: &'a Tensor,
    pub normed: &'a Tensor,
    pub blend: Option<EmbeddingBlend<'a>>,
    /// The dense matrices that will read the outputs. If they all prefer one encoding, the outputs are written in that
    /// alone. If they do not, or there are none, the output tensors themselves are written.
    pub readers: &'a [&'a Matrix],
}

/// The results of a sublayer's input norm, as the inputs of its first matmuls.
pub struct NormOutputs {
    pub normed: MatmulInput,
    /// The blend of `normed` with the token's embedding, in a model that has one.
    pub blended: Option<MatmulInput>,
}

impl From<MatmulInput> for NormOutputs {
    fn from(normed: MatmulInput) -> Self {
        Self { normed, blended: None }
    }
}

/// Computes `residual += post_norm(output)`, then `normed = next_norm(residual)` and
/// `blended = share · normed + (1 − share) · embedding`.
pub fn post_norm_residual(recorder: &mut Recorder, op: PostNormResidual) -> Result<NormOutputs> {
    let PostNormResidual { table, epsilon, change, is_scaled, has_next_norm, residual, normed, blend, readers } = op;
    let config = recorder.config;
    let (scale, added, experts) = match change {
        ResidualChange::Scale(scale) => (scale, None, None),
        ResidualChange::AddNormed(output) => (1.0, Some(output), None),
        ResidualChange::AddBranches(output, experts) => (1.0, Some(output), Some(experts)),
    };
    let shape = Shape::tokens(config.bucket, residual.width);
    let tensors = [Some(residual), Some(normed), added, blend.map(|it| it.embedding), blend.map(|it| it.blended)];
    for tensor in tensors.into_iter().flatten() {
        tensor.assert_shape(shape);
    }
    assert_holds(table, 2 * residual.stride() + 2, "the table of two norms");

    let encoding = common_encoding(config, readers);
    let mut destination = |tensor: &Tensor| match encoding {
        Encoding::F32 => Ok(Encoded::in_place(tensor)),
        _ => Encoded::allocate(recorder, tensor, encoding),
    };
    let variant = config
        .reduction("norm/post_norm_residual", config.threads_for_row(residual.vec4s()))
        .switch("UPDATE", added.is_some())
        .switch("EXPERTS", experts.is_some())
        .switch("COMBINED", experts.is_some_and(|experts| matches!(experts.output, SublayerOutput::Rows(_))))
        .switch("SCALED", is_scaled)
        .switch("NO_NEXT_NORM", !has_next_norm)
        .switch("BLEND", blend.is_some())
        .switch("INT8", encoding == Encoding::Int8)
        .switch("F16", matches!(encoding, Encoding::F16 | Encoding::F16Tiles))
        .switch("TILES", encoding == Encoding::F16Tiles)
        .float("EPSILON", epsilon)
        .float("SCALE", scale)
        .int("WIDTH", residual.width)
        .int("VEC4S", residual.vec4s());
    let encoded = destination(normed)?;
    let mut dispatch = per_row(variant)
        .bind("table", table)
        .bind("update", added.map(|added| &added.buffer))
        .bind("residual", &residual.buffer)
        .bind("normed", &encoded.values)
        .bind("normed_scales", &encoded.scales);
    if let Some(ExpertBranch { output, norms }) = experts {
        assert_holds(norms, 2 * residual.stride(), "the table of two branches' norms");
        dispatch = output.bind(shape, dispatch, "combined").bind("branch_norms", norms);
    }
    let mut outputs = NormOutputs::from(MatmulInput::encoded_only(normed, encoded));
    if let Some(EmbeddingBlend { embedding, blended }) = blend {
        let encoded = destination(blended)?;
        dispatch = dispatch
            .bind("embedding", &embedding.buffer)
            .bind("blended", &encoded.values)
            .bind("blended_scales", &encoded.scales);
        outputs.blended = Some(MatmulInput::encoded_only(blended, encoded));
    }
    recorder.push(dispatch)?;
    Ok(outputs)
}

/// Returns the encoding that all readers prefer, or else f32, from which each can make its own.
fn common_encoding(config: PlanConfig, readers: &[&Matrix]) -> Encoding {
    let mut preferred = readers.iter().map(|matrix| preferred_encoding(config, matrix));
    match preferred.next() {
        Some(first) if preferred.all(|other| other == first) => first,
        _ => Encoding::F32,
    }
}
