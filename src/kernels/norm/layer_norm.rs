//! LayerNorm, which encoders apply after each residual connection.

use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::grid::per_row;
use crate::kernels::matmul::{Encoded, Encoding, preferred_encoding};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::util::padded;
use crate::kernels::{BLOCK, MatmulInput, Matrix, Recorder, Tensor};

/// Lays out a LayerNorm's weight and bias for [`layer_norm`].
pub fn layer_norm_table(weight_and_bias: [Vec<f32>; 2]) -> Vec<f32> {
    let stride = weight_and_bias[0].len().next_multiple_of(BLOCK as usize);
    weight_and_bias.map(|vector| padded(vector, stride)).concat()
}

/// Computes `x = weight ⊙ (x - mean(x)) / sqrt(variance(x) + epsilon) + bias` in each row. If a matrix like `reader`
/// would take the result in f16, the same dispatch quantises it.
pub fn layer_norm(
    recorder: &mut Recorder,
    values: &Tensor,
    table: &Buffer,
    epsilon: f32,
    reader: Option<&Matrix>,
) -> Result<MatmulInput> {
    let config = recorder.config;
    values.assert_shape(Shape::tokens(config.bucket, values.width));
    assert_holds(table, 2 * values.stride(), "a LayerNorm's weight and bias");
    let writes_f16 = reader.is_some_and(|matrix| preferred_encoding(config, matrix) == Encoding::F16);
    let variant = config
        .reduction("norm/layer_norm", config.threads_for_row(values.vec4s()))
        .switch("F16", writes_f16)
        .float("EPSILON", epsilon)
        .int("WIDTH", values.width)
        .int("VEC4S", values.vec4s());
    let mut dispatch = per_row(variant).bind("weight_and_bias", table).bind("values", &values.buffer);
    let mut result = MatmulInput::plain(values);
    if writes_f16 {
        let copy = Encoded::allocate(recorder, values, Encoding::F16)?;
        dispatch = copy.bind(dispatch);
        result = result.with_copy(copy);
    }
    recorder.push(dispatch).map(|()| result)
}
