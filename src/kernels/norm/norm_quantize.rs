//! Makes a matmul's input in one dispatch: gathers rows, normalises or gates them, and quantises them.

use super::split_k_norm::split_k_norm;
use crate::Result;
use crate::gpu::{Buffer, Dispatch};
use crate::kernels::grid::Axis;
use crate::kernels::matmul::{Encoded, Encoding, Gating, Transform};
use crate::kernels::shapes::Shape;
use crate::kernels::{DynamicDims, MatmulInput, Recorder, Tensor};

/// `weight ⊙ x / sqrt(mean(x²) + epsilon)`
#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    pub weight: &'a Buffer,
    pub epsilon: f32,
}

/// Applies the input's transform, and writes the result to each of `copies`.
pub(in crate::kernels) fn norm_quantize(
    recorder: &mut Recorder,
    input: &MatmulInput,
    copies: &[Encoded],
) -> Result<()> {
    let (config, tensor) = (recorder.config, &input.tensor);
    let (norm, gates) = match &input.transform {
        Transform::None => (None, None),
        Transform::RmsNorm { weight, epsilon } => (Some(RmsNorm { weight, epsilon: *epsilon }), None),
        Transform::Gate(gates, gating) => (None, Some((gates, *gating))),
    };
    let norm_of_all_rows = norm.filter(|_| !input.gathers_outputs);
    if let Some(fused) = norm_of_all_rows.and_then(|norm| split_k_norm(recorder, tensor, norm, copies)) {
        return recorder.push(fused);
    }
    let (gates, gating) = gates.unzip();
    let (first_gate, gate_head_size, gates_end) = match gating {
        None | Some(Gating::Sigmoid) => (0, 0, tensor.width),
        Some(Gating::SigmoidByHead { head_size }) => (head_size, head_size, 2 * tensor.width),
        Some(Gating::Gelu { first_column }) => (first_column, 0, first_column + tensor.width),
    };
    if let Some(gates) = gates {
        gates.assert_shape(Shape::tokens(config.bucket, gates_end).or_wider());
        assert!(first_gate.is_multiple_of(4), "the gates start at a whole vec4");
    }
    // A norm needs the row's sum of squares, and f16 needs its largest value.
    let reduces_row = norm.is_some() || copies.iter().any(|copy| copy.encoding.is_f16());
    let threads = config.reduction_threads(if reduces_row { config.threads_for_row(tensor.vec4s()) } else { 128 });
    let iterations = tensor.vec4s().div_ceil(threads);
    // A few rows cannot fill a GPU, so each is spread over as many workgroups as it can use.
    let slices = if config.is_large_batch() || config.caps.software { 1 } else { iterations };
    let variant = config
        .reduction("norm/norm_quantize", threads)
        .switch("NORM", norm.is_some())
        .switch("GATE", gates.is_some())
        .switch("GELU", matches!(gating, Some(Gating::Gelu { .. })))
        .switch("GATE_BY_HEAD", gate_head_size > 0)
        .switch("OUTPUT_ROWS", input.gathers_outputs)
        .int("UNROLL", iterations.min(4))
        .float("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
        .int("WIDTH", tensor.width)
        .int("GATE_VEC4S", gates.map_or(0, |gates| gates.vec4s()))
        .int("FIRST_GATE_VEC4", first_gate / 4)
        .int("GATE_HEAD_VEC4S", gate_head_size / 4)
        .int("SLICES", slices);
    let rows_per_token = tensor.rows_per_token;
    let dispatch = Dispatch::new(variant, move |dims: &DynamicDims| [slices, dims.rows * rows_per_token, 1])
        .bind("input", &tensor.buffer)
        .bind("gates", gates.map(|gates| &gates.buffer))
        .bind("norm_weight", norm.map(|norm| norm.weight));
    recorder.push_foldable(bind_copies(dispatch, tensor, copies), Axis::Y)
}

/// Completes the dispatch of a kernel that writes `copies` of a tensor through `lib/encoded_output`.
pub(super) fn bind_copies(
    mut dispatch: Dispatch<DynamicDims>,
    tensor: &Tensor,
    copies: &[Encoded],
) -> Dispatch<DynamicDims> {
    let writes = |encoding| copies.iter().any(|copy| copy.encoding == encoding);
    dispatch.variant = dispatch
        .variant
        .switch("F32", writes(Encoding::F32))
        .switch("F16", copies.iter().any(|copy| copy.encoding.is_f16()))
        .switch("TILES", writes(Encoding::F16Tiles))
        .switch("INT8", writes(Encoding::Int8))
        .int("VEC4S", tensor.vec4s());
    let dispatch = copies.iter().fold(dispatch, |dispatch, copy| copy.bind(dispatch));
    dispatch.reading(&format!("{:?} {}", copies[0].encoding, tensor.width), 0)
}
