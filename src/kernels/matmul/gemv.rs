//! The tiles of the GEMV kernels, which serve few tokens and are limited by memory bandwidth.

use super::Encoding;
use super::selection::{GridOrder, InputState, Kernel};
use crate::gpu::Variant;
use crate::kernels::{BLOCK, Bucket, Epilogue, Matrix, PlanConfig};

/// Below this size, a matmul's time goes into starting it, and the shortest code is the fastest.
const SMALL_MATRIX_BYTES: u64 = 6 << 20;
/// With more inputs in workgroup memory, too few workgroups of `gemv_batched` would run at once.
const MAX_STAGED_BYTES: u32 = 18 << 10;
const BATCHED_THREADS: u32 = 128;

fn kernel(variant: Variant, encoding: Encoding, tile_tokens: u32, tile_rows: u32) -> Kernel {
    Kernel {
        variant: variant.switch("INT8", encoding == Encoding::Int8),
        encoding,
        tile_tokens,
        tile_rows,
        k_splits: 1,
        grid_order: GridOrder::WeightRowsFirst,
        skips_unused_tokens: false,
    }
}

pub(super) fn plain(config: PlanConfig, matrix: &Matrix, tokens: u32, encoding: Encoding) -> Kernel {
    let packs = matrix.row_packs();
    let dequantises = encoding == Encoding::F32 && matrix.format.is_quantised();
    let is_small = matrix.bytes() < SMALL_MATRIX_BYTES;
    // Every row and token takes a register, and without subgroups a place in workgroup memory for each thread.
    let max_sums = if config.caps.subgroups { 64 } else { 32 };
    // More rows share each load of the inputs, which matters when those outweigh the weights.
    let max_rows = match (dequantises, is_small) {
        (true, false) if tokens == 1 => 8,
        (true, false) => 4,
        (false, _) if tokens > 1 || packs < 64 || encoding == Encoding::F32BeforeNorm => 4,
        _ => 2,
    };
    // Memory is kept busy by many threads that each ask for one pack of every row.
    let max_threads = if tokens > 2 { 32 } else { 256 };
    let iterations = packs.div_ceil(max_threads);
    let threads = config.reduction_threads(packs.div_ceil(iterations).next_multiple_of(32));
    // A thread applies the epilogue to two sums at most.
    let tile_rows = (max_sums.min(2 * threads) / tokens).min(max_rows);
    let variant = config
        .reduction("matmul/gemv", threads)
        .switch("EARLY_INPUT", tokens == 1 && encoding == Encoding::Int8)
        .int("TILE_ROWS", tile_rows);
    kernel(variant, encoding, tokens, tile_rows)
}

/// Without int8, a thread of `gemv` holds 32 inputs in f32 for each token. Those of eight tokens spill on a Vega APU.
pub(super) fn most_plain_tokens(config: PlanConfig, matrix: &Matrix) -> u32 {
    let may_spill = matrix.format.is_quantised() && !config.caps.packed_dot && !config.caps.software;
    if may_spill { 4 } else { Bucket::MAX_SMALL }
}

/// Fuses the input's norm into a GEMV of one token. Quantised weights are too few bytes to hide that work behind.
pub(super) fn with_norm(config: PlanConfig, matrix: &Matrix, input: InputState) -> Option<Kernel> {
    let epsilon = input.fusable_norm_epsilon?;
    if config.bucket != Bucket::of(1) || matrix.format.is_quantised() || matrix.bias.is_some() {
        return None;
    }
    let kernel = plain(config, matrix, 1, Encoding::F32BeforeNorm);
    let variant = kernel.variant.switch("NORM", true).float("EPSILON", epsilon).int("WIDTH", matrix.columns);
    Some(Kernel { variant, ..kernel })
}

/// Returns `gemv_quantize`, for a matmul of one token in int8 that is `top_k` matrices of a stack, or one.
pub(super) fn quantizing(config: PlanConfig, matrix: &Matrix, epilogue: Epilogue, top_k: u32) -> Kernel {
    const THREAD_ROWS: u32 = 4;
    let tile_rows = if epilogue.is_gated() { 2 * BLOCK } else { BLOCK };
    let thread_groups = tile_rows / THREAD_ROWS;
    // The workgroups are few and long, so all should run at once, and then have as many threads as fill the device.
    let workgroups = top_k * matrix.rows.div_ceil(tile_rows);
    let filling_threads = (config.caps.filling_workgroups * 256 / workgroups).min(config.widest_workgroup()).min(512);
    let lanes = (filling_threads / thread_groups).min(matrix.row_packs().next_power_of_two()).clamp(8, 64);
    let variant = Variant::new("matmul/gemv_quantize")
        .int("TILE_ROWS", tile_rows)
        .int("THREAD_ROWS", THREAD_ROWS)
        .int("LANES", 1 << lanes.ilog2());
    kernel(variant, Encoding::Int8, 1, tile_rows)
}

/// Stages the inputs of several tokens in workgroup memory, since reading them is a large part of the work. The matrix
/// must be dense, and its rows long enough to share out among the lanes.
pub(super) fn batched_dense(config: PlanConfig, matrix: &Matrix, encoding: Encoding) -> Option<Kernel> {
    let tokens = config.bucket.capacity();
    if tokens == 1 || config.caps.software || matrix.experts > 1 || matrix.row_packs() < 32 {
        return None;
    }
    let is_int8 = encoding == Encoding::Int8;
    if is_int8 && tokens > 8 {
        // Tiles of few tokens make the time rise in small steps with the batch.
        let kernel =
            BatchedTile { tokens: 8, lanes: 16, thread_rows: most_thread_rows(config, matrix) }.kernel(encoding);
        return Some(Kernel { skips_unused_tokens: true, ..kernel });
    }
    let lanes = 32;
    let pack_weights = matrix.format.pack_weights();
    let token_bytes = lanes * if is_int8 { pack_weights + 4 } else { 4 * pack_weights };
    let tokens = tokens.min(1 << (config.caps.workgroup_bytes.min(MAX_STAGED_BYTES) / token_bytes).ilog2());
    // More rows share each staged input, but a low matrix then has too few workgroups to keep memory busy.
    let thread_rows = if is_int8 && tokens <= 4 && matrix.rows < 16384 { 2 } else { most_thread_rows(config, matrix) };
    Some(BatchedTile { tokens, lanes, thread_rows }.kernel(encoding))
}

/// Does the same for the tokens of one expert. The experts together have workgroups enough, so each takes many rows.
pub(super) fn batched_experts(config: PlanConfig, matrix: &Matrix, tokens: u32, encoding: Encoding) -> Option<Kernel> {
    let tile = BatchedTile { tokens, lanes: 8, thread_rows: most_thread_rows(config, matrix) };
    let applies = tokens > 1 && !config.caps.software && matrix.row_packs() >= tile.lanes;
    applies.then(|| tile.kernel(encoding))
}

/// Without int8, a thread of `gemv_batched` holds quantised weights as f32. Four rows of those spill on a Vega APU.
fn most_thread_rows(config: PlanConfig, matrix: &Matrix) -> u32 {
    if matrix.format.is_quantised() && !config.caps.packed_dot { 2 } else { 4 }
}

/// The tile of `gemv_batched`.
struct BatchedTile {
    tokens: u32,
    /// The threads that stride side by side along the same weight rows.
    lanes: u32,
    thread_rows: u32,
}

impl BatchedTile {
    fn kernel(self, encoding: Encoding) -> Kernel {
        let thread_groups = BATCHED_THREADS / self.lanes;
        let variant = Variant::new("matmul/gemv_batched")
            .int("LANES", self.lanes)
            .int("THREAD_GROUPS", thread_groups)
            .int("THREAD_ROWS", self.thread_rows);
        kernel(variant, encoding, self.tokens, thread_groups * self.thread_rows)
    }
}
