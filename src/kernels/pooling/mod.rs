//! Pooling, which reduces the hidden states of a text to one vector, and the activation that follows it.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::shapes::{Shape, assert_holds};
use super::{DynamicDims, MAX_SPANS, Recorder, Tensor};
use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};

/// How a text's hidden states become one. The names are those of sentence-transformers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PoolingMode {
    /// The first token's.
    Cls,
    LastToken,
    Mean,
    /// The sum, divided by the square root of the number of tokens.
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrtLength,
    /// The mean with weights that grow with the position.
    WeightedMean,
    Max,
}

/// What is done to a pooled vector or a score at the very end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolerActivation {
    /// L2 normalisation.
    Normalize,
    Sigmoid,
}

/// How one span is pooled. `shaders/lib/pooling.wgsl` has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PoolingParams {
    /// The positions from the first to the last count.
    first_position: u32,
    last_position: u32,
    /// Each term of a sum is multiplied by this.
    scale: f32,
    /// The activation sees only so many first values.
    dimensions: u32,
}

impl PoolingParams {
    /// Pools these `positions`, of which there must be at least one.
    pub fn new(mode: PoolingMode, positions: Range<usize>, dimensions: usize) -> Self {
        let (first, last, count) = (positions.start as u32, positions.end as u32 - 1, positions.len() as f32);
        let (first_position, last_position, scale) = match mode {
            PoolingMode::Cls => (first, first, 1.0),
            PoolingMode::LastToken => (last, last, 1.0),
            PoolingMode::Max => (first, last, 1.0),
            PoolingMode::Mean => (first, last, count.recip()),
            PoolingMode::MeanSqrtLength => (first, last, count.sqrt().recip()),
            // The weights run from `first + 1` to `last + 1`.
            PoolingMode::WeightedMean => (first, last, 2.0 / (count * (first + last + 2) as f32)),
        };
        Self { first_position, last_position, scale, dimensions: dimensions as u32 }
    }
}

/// Reduces each span's rows of `input` to the row of `output` that has the span's index. `params` has a [`PoolingParams`]
/// for each span. A text that takes several steps must be the first span of each.
pub fn pool(
    recorder: &mut Recorder,
    mode: PoolingMode,
    params: &Buffer,
    input: &Tensor,
    output: &Tensor,
) -> Result<()> {
    const THREADS: u32 = 64;
    input.assert_shape(Shape::tokens(recorder.config.bucket, input.width));
    output.assert_shape(Shape::rows(MAX_SPANS as u32, input.width));
    output.assert_distinct(input);
    assert_params(params);
    let variant = Variant::new("pooling/pool")
        .switch("MAX", mode == PoolingMode::Max)
        .switch("WEIGHTED", mode == PoolingMode::WeightedMean)
        .int("THREADS", THREADS)
        .int("WIDTH", input.width)
        .int("STRIDE", input.stride());
    let workgroups = input.width.div_ceil(THREADS);
    let dispatch = Dispatch::new(variant, move |dims: &DynamicDims| [workgroups, dims.spans, 1]);
    recorder.push(dispatch.bind("params", params).bind("input", &input.buffer).bind("output", &output.buffer))
}

/// Applies `activation` to each row. A plan with this operation has a row for each span.
pub fn pooler_activation(
    recorder: &mut Recorder,
    activation: PoolerActivation,
    params: &Buffer,
    values: &Tensor,
) -> Result<()> {
    assert_params(params);
    let variant = (recorder.config.reduction("pooling/activation", 64))
        .switch("SIGMOID", activation == PoolerActivation::Sigmoid)
        .int("STRIDE", values.stride());
    recorder.push(super::grid::per_row(variant).bind("params", params).bind("values", &values.buffer))
}

fn assert_params(params: &Buffer) {
    assert_holds(params, (MAX_SPANS * size_of::<PoolingParams>() / 4) as u32, "the spans' pooling");
}
