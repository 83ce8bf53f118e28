//! A weighted sum of two tensors, of which one is normalised slice by slice.

use crate::Result;
use crate::gpu::Dispatch;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{DynamicDims, Recorder, RmsNorm, Tensor};

/// Computes `output = input_factor · norm(input) + output_factor · output`. Each `slice_width` columns of a row have a
/// norm of their own, and all slices share its weight.
pub fn add_normed_slices(
    recorder: &mut Recorder,
    input: &Tensor,
    norm: RmsNorm,
    slice_width: u32,
    [input_factor, output_factor]: [f32; 2],
    output: &Tensor,
) -> Result<()> {
    let config = recorder.config;
    assert!(output.width.is_multiple_of(slice_width), "a row is whole slices");
    for tensor in [input, output] {
        tensor.assert_shape(Shape::tokens(config.bucket, output.width));
    }
    output.assert_distinct(input);
    assert_holds(norm.weight, slice_width, "a norm's weight");

    let variant = config
        .reduction("norm/add_normed_slices", 64)
        .float("EPSILON", norm.epsilon)
        .float("INPUT_FACTOR", input_factor)
        .float("OUTPUT_FACTOR", output_factor)
        .int("WIDTH", slice_width)
        .int("STRIDE", output.stride());
    let slices = output.width / slice_width;
    let dispatch = Dispatch::new(variant, move |dims: &DynamicDims| [slices, dims.rows, 1]);
    recorder.push(dispatch.bind("input", &input.buffer).bind("norm_weight", norm.weight).bind("output", &output.buffer))
}
