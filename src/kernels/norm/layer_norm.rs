//! LayerNorm, which encoders apply after each residual connection.

use crate::Result;
use crate::gpu::Buffer;
use crate::kernels::grid::per_row;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{Recorder, Tensor};

/// Computes `x = weight ⊙ (x - mean(x)) / sqrt(variance(x) + epsilon) + bias` in each row. The bias follows the weight.
pub fn layer_norm(recorder: &mut Recorder, values: &Tensor, weight_and_bias: &Buffer, epsilon: f32) -> Result<()> {
    let config = recorder.config;
    values.assert_shape(Shape::tokens(config.bucket, values.width));
    assert_holds(weight_and_bias, 2 * values.width, "a LayerNorm's weight and bias");
    let variant = config
        .reduction("norm/layer_norm", config.threads_for_row(values.vec4s()))
        .float("EPSILON", epsilon)
        .int("WIDTH", values.width)
        .int("STRIDE", values.stride());
    recorder.push(per_row(variant).bind("weight_and_bias", weight_and_bias).bind("values", &values.buffer))
}
