//! The gated RMS norm between a recurrence and its output projection.

use crate::Result;
use crate::gpu::Dispatch;
use crate::kernels::matmul::with_int8_output;
use crate::kernels::{BLOCK, DynamicDims, MatmulInput, PlanConfig, Recorder, RmsNorm, Tensor};

/// Starts the dispatch of `ssm/gated_rms_norm`. The caller adds the input, the output and their strides.
pub(super) fn gated_rms_norm(
    config: PlanConfig,
    norm: RmsNorm,
    groups: u32,
    group_size: u32,
    rows: fn(&DynamicDims) -> u32,
) -> Dispatch<DynamicDims> {
    let group_vec4s = group_size / 4;
    let variant = config
        .reduction("ssm/gated_rms_norm", group_vec4s.next_multiple_of(32).min(256))
        .float("EPSILON", norm.epsilon)
        .int("GROUP_VEC4S", group_vec4s);
    Dispatch::new(variant, move |dims: &DynamicDims| [groups, rows(dims), 1]).bind("norm_weight", norm.weight)
}

/// Does as [`with_int8_output`] for a kernel in which a workgroup has one group of channels. It can quantise that group
/// only if it is whole blocks.
pub(super) fn with_int8_groups(
    recorder: &mut Recorder,
    dispatch: Dispatch<DynamicDims>,
    output: &Tensor,
    group_size: u32,
) -> Result<(Dispatch<DynamicDims>, MatmulInput)> {
    if group_size.is_multiple_of(BLOCK) {
        with_int8_output(recorder, dispatch, output)
    } else {
        Ok((dispatch, MatmulInput::plain(output)))
    }
}
