//! A scaled residual connection and its norm, fused into the GEMV that reads them.
//!
//! The GEMV computes the connection's sum again, so it need not wait for `residual_scale_norm` and runs beside it.

use super::ScaledSum;
use crate::Result;
use crate::gpu::{Dispatch, Variant};
use crate::kernels::{DynamicDims, Matrix, Recorder, Scratch, Tensor};

/// The kernel reduces its sums in segments of so many threads.
const MIN_LANES: u32 = 16;
/// A thread keeps up to so many packs in registers.
const MAX_LANE_PACKS: u32 = 8;

/// Computes `matrix · norm(sum) + bias` in f32, for a sum that was not written in place. Where that does not pay or is
/// not possible, this records nothing and returns `None`, and the caller must use a matmul.
pub fn residual_scale_gemv(
    recorder: &mut Recorder,
    sum: &ScaledSum,
    matrix: &Matrix,
    scratch: &'static Scratch,
) -> Result<Option<Tensor>> {
    let (config, caps) = (recorder.config, recorder.config.caps);
    assert_eq!((matrix.experts, matrix.columns), (1, sum.residual.width), "a dense matrix reads the norm");
    let [shard] = &matrix.shards[..] else { return Ok(None) };
    let threads: u32 = 1 << caps.workgroup_threads.min(512).ilog2();
    // Each workgroup reads the connection's weights again, so there are no more than a device runs at once.
    let min_tile_rows = matrix.rows.div_ceil(caps.filling_workgroups / 4).next_power_of_two();
    let lanes = matrix.row_packs().div_ceil(2).next_power_of_two().max(MIN_LANES).min(threads / min_tile_rows);
    let fits = lanes >= MIN_LANES
        && matrix.row_packs() <= lanes * MAX_LANE_PACKS
        && 18 * sum.residual.vec4s() + 10 * threads <= caps.workgroup_bytes;
    // A rollback reads a projection again, from a tensor of its own.
    let is_plain_decode = config.bucket.capacity() == 1 && !config.with_lora && !config.may_roll_back;
    if !fits || !is_plain_decode || sum.norm.is_layer_norm || sum.reads_normed() || matrix.column_order.is_some() {
        return Ok(None);
    }

    let output = recorder.concurrent_tensor(scratch, matrix.rows)?;
    let variant = matrix
        .specialise(Variant::new("norm/residual_scale_gemv"), shard)
        .switch("BIAS", matrix.bias.is_some())
        .int("THREADS", threads)
        .int("LANES", lanes);
    let workgroups = matrix.rows.div_ceil(threads / lanes);
    let dispatch = Dispatch::new(variant, move |dims: &DynamicDims| [workgroups, dims.rows, 1])
        .reading(&format!("{}x{}", matrix.rows, matrix.columns), matrix.bytes())
        .bind("bias", &matrix.bias)
        .bind("output", &output.buffer);
    recorder.push(shard.bind(sum.bind(config.bucket, dispatch)))?;
    Ok(Some(output))
}
