//! A scaled residual connection, fused with the norm after it.

use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::grid::per_row;
use crate::kernels::matmul::with_int8_output;
use crate::kernels::moe::bind_expert_outputs;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::util::padded;
use crate::kernels::{BLOCK, MatmulInput, Recorder, Routing, Tensor};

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
pub enum SublayerOutput<'a> {
    /// Nothing is added at the start of a model.
    None,
    Rows(&'a Tensor),
    /// The experts' outputs still have to be weighted and summed. A token that skips the experts gets zero, or with
    /// `skip_passes_input` the experts' input.
    Experts {
        routing: &'a Routing,
        outputs: &'a Tensor,
        skip_passes_input: bool,
    },
}

/// Computes `residual = residual_scale ⊙ residual + output_scale ⊙ output + shift`, and then
/// `normed = norm_weight ⊙ norm(residual) + norm_bias`. On entry, `normed` holds the sublayer's input.
pub fn residual_scale_norm(
    recorder: &mut Recorder,
    table: &Buffer,
    norm: NormKind,
    output: SublayerOutput,
    residual: &Tensor,
    normed: &Tensor,
) -> Result<MatmulInput> {
    let config = recorder.config;
    let shape = Shape::tokens(config.bucket, residual.width);
    residual.assert_shape(shape);
    normed.assert_shape(shape);
    assert_holds(table, 5 * residual.stride(), "the table of a scaled residual connection");

    let variant = config
        .reduction("norm/residual_scale_norm", config.threads_for_row(residual.vec4s()))
        .switch("LAYER_NORM", norm.is_layer_norm)
        .float("EPSILON", norm.epsilon)
        .int("WIDTH", residual.width)
        .int("VEC4S", residual.vec4s());
    let dispatch = match output {
        SublayerOutput::None => per_row(variant),
        SublayerOutput::Rows(rows) => {
            rows.assert_shape(shape);
            per_row(variant.switch("UPDATE", true)).bind("update", &rows.buffer)
        }
        SublayerOutput::Experts { routing, outputs, skip_passes_input } => {
            outputs.assert_shape(shape.rows_per_token(routing.top_k));
            let variant = variant.switch("MOE_COMBINE", true).switch("SKIP_PASSES_INPUT", skip_passes_input);
            bind_expert_outputs(per_row(variant), routing, outputs)
        }
    };
    let (dispatch, result) = with_int8_output(recorder, dispatch, normed)?;
    recorder.push(dispatch.bind("table", table).bind("residual", &residual.buffer).bind("normed", &normed.buffer))?;
    Ok(result)
}
