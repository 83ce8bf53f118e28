//! A scaled residual connection, fused with the norm after it.

use crate::Result;
use crate::gpu::{Buffer, Dispatch};
use crate::kernels::grid::per_row;
use crate::kernels::matmul::with_int8_output;
use crate::kernels::moe::bind_expert_outputs;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::util::padded;
use crate::kernels::{BLOCK, Bucket, DynamicDims, MatmulInput, Recorder, Routing, Tensor};

/// The small weights of [`residual_scale_norm`]. Each is `[hidden size]`.
pub struct ResidualScaleWeights {
    pub residual_scale: Vec<f32>,
    pub output_scale: Vec<f32>,
    pub shift: Vec<f32>,
    pub norm_weight: Vec<f32>,
    pub norm_bias: Vec<f32>,
}

impl ResidualScaleWeights {
    /// Lays the weights out as the shader's `table`.
    pub fn table(self) -> Vec<f32> {
        let stride = self.norm_weight.len().next_multiple_of(BLOCK as usize);
        let vectors = [self.residual_scale, self.output_scale, self.shift, self.norm_weight, self.norm_bias];
        vectors.map(|vector| padded(vector, stride)).concat()
    }
}

/// An RMS norm or a layer norm.
#[derive(Clone, Copy, Debug)]
pub struct NormKind {
    /// Whether the mean is subtracted first, as in a layer norm.
    pub is_layer_norm: bool,
    pub epsilon: f32,
}

/// What a sublayer gives to the residual connection after it.
pub enum SublayerOutput {
    /// Nothing is added at the start of a model.
    None,
    Rows(Tensor),
    /// The experts' outputs still have to be weighted and summed. A token that skips the experts gets zero, or with
    /// `skip_passes_input` the experts' input.
    Experts {
        routing: Routing,
        outputs: Tensor,
        skip_passes_input: bool,
    },
}

impl SublayerOutput {
    /// Binds rows of that `shape` to the variable `name`, or the experts' outputs as `lib/moe_sum` reads them.
    pub(super) fn bind(
        &self,
        shape: Shape,
        dispatch: Dispatch<DynamicDims>,
        name: &'static str,
    ) -> Dispatch<DynamicDims> {
        match self {
            Self::None => dispatch,
            Self::Rows(rows) => {
                rows.assert_shape(shape);
                dispatch.bind(name, &rows.buffer)
            }
            Self::Experts { routing, outputs, .. } => {
                outputs.assert_shape(shape.rows_per_token(routing.top_k));
                bind_expert_outputs(dispatch, routing, outputs)
            }
        }
    }
}

/// `residual_scale ⊙ residual + output_scale ⊙ output + shift`, and the kind of norm that follows it.
pub struct ScaledSum {
    pub table: Buffer,
    pub norm: NormKind,
    pub residual: Tensor,
    pub output: SublayerOutput,
}

impl ScaledSum {
    /// Completes the dispatch of a kernel that imports `lib/scaled_residual`.
    pub(super) fn bind(&self, bucket: Bucket, mut dispatch: Dispatch<DynamicDims>) -> Dispatch<DynamicDims> {
        let Self { table, norm, residual, output } = self;
        let shape = Shape::tokens(bucket, residual.width);
        residual.assert_shape(shape);
        assert_holds(table, 5 * residual.stride(), "the table of a scaled residual connection");
        dispatch.variant = dispatch
            .variant
            .switch("UPDATE", matches!(output, SublayerOutput::Rows(_)))
            .switch("MOE_COMBINE", matches!(output, SublayerOutput::Experts { .. }))
            .switch("SKIP_PASSES_INPUT", self.reads_normed())
            .float("EPSILON", norm.epsilon)
            .int("WIDTH", residual.width)
            .int("VEC4S", residual.vec4s());
        output.bind(shape, dispatch, "update").bind("table", table).bind("residual", &residual.buffer)
    }

    /// Whether the sum needs the previous norm's result, which its own norm replaces.
    pub(super) fn reads_normed(&self) -> bool {
        matches!(self.output, SublayerOutput::Experts { skip_passes_input: true, .. })
    }
}

/// Writes the sum to `new_residual`, which may be its own residual, and then
/// `normed = norm_weight ⊙ norm(new_residual) + norm_bias`. On entry, `normed` holds the sublayer's input.
pub fn residual_scale_norm(
    recorder: &mut Recorder,
    sum: &ScaledSum,
    new_residual: &Tensor,
    normed: &Tensor,
) -> Result<MatmulInput> {
    let config = recorder.config;
    let shape = Shape::tokens(config.bucket, sum.residual.width);
    new_residual.assert_shape(shape);
    normed.assert_shape(shape);

    let variant = config
        .reduction("norm/residual_scale_norm", config.threads_for_row(normed.vec4s()))
        .switch("LAYER_NORM", sum.norm.is_layer_norm)
        .switch("IN_PLACE", new_residual.id == sum.residual.id);
    let (dispatch, result) = with_int8_output(recorder, sum.bind(config.bucket, per_row(variant)), normed)?;
    recorder.push(dispatch.bind("new_residual", &new_residual.buffer).bind("normed", &normed.buffer))?;
    Ok(result)
}
