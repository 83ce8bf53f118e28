//! An RMS norm that also reduces the split-K matmul before it.

use super::RmsNorm;
use super::norm_quantize::bind_copies;
use crate::gpu::Dispatch;
use crate::kernels::grid::per_row;
use crate::kernels::matmul::Encoded;
use crate::kernels::{Bucket, DynamicDims, PlanConfig, Recorder, Tensor};

/// A thread keeps two vec4s in registers for each of its iterations.
const MAX_ITERATIONS: u32 = 8;

/// If the last dispatch is the reduction that writes `tensor`, returns one to replace it, which also writes the norm of
/// the tensor to each of `copies`.
pub(super) fn split_k_norm(
    recorder: &mut Recorder,
    tensor: &Tensor,
    norm: RmsNorm,
    copies: &[Encoded],
) -> Option<Dispatch<DynamicDims>> {
    let config = recorder.config;
    // Up to so many rows all have their workgroups running at once, even if those are as wide as for a single row.
    let is_few = config.bucket.capacity() <= config.caps.filling_workgroups / 8;
    let sizing = if is_few { PlanConfig { bucket: Bucket::of(1), ..config } } else { config };
    let threads = config.reduction_threads(sizing.threads_for_row(tensor.vec4s()));
    let iterations = tensor.vec4s().div_ceil(threads);
    if iterations > MAX_ITERATIONS {
        return None;
    }
    let reduction = recorder.take_reduction(tensor)?;
    let variant = config
        .reduction("norm/split_k_norm", threads)
        .int("ITERATIONS", iterations)
        .float("EPSILON", norm.epsilon)
        .int("WIDTH", tensor.width);
    Some(bind_copies(reduction.bind(per_row(variant)).bind("norm_weight", norm.weight), tensor, copies))
}
