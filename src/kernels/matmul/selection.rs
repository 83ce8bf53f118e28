//! Kernel selection: which kernel a matmul gets.
//!
//! A matmul of M tokens with an N × K matrix is limited by one of two things. With few tokens, each weight is used so
//! seldom that reading the weights takes all the time, and the best kernel is the one that keeps memory busiest. With
//! many tokens the arithmetic takes the time, and the best kernel is the one that reuses tiles most. The plan's bucket
//! says which case holds, and the device's `Caps` say which instructions there are. For a dense matrix the first row of
//! this table that applies wins:
//!
//! | tokens | condition | kernel | input |
//! |---|---|---|---|
//! | 1 | float weights, no bias, a norm still to apply | `gemv`, with the norm fused | f32 |
//! | 9 to 32 | cooperative matrices, weights of under 8 bits | `gemm_skinny` | f16 tiles |
//! | 9 or more | cooperative matrices | `gemm_coopmat` | f16 |
//! | 2 to 16, or to 32 in int8 | long rows, on a real GPU | `gemv_batched` | int8 or f32 |
//! | 1 to 16 | | `gemv` | int8 or f32 |
//! | 17 or more | integer weights, packed dot products | `gemm_int8` | int8 |
//! | 17 or more | integer weights, f16 arithmetic | `gemm_f16` | f16 |
//! | 17 or more | | `gemm_tiled` | f32 |
//!
//! In a small batch, the tokens of a mixture of experts seldom share an expert, so each pair of a token and an expert
//! is a `gemv` of its own. In a larger batch they are sorted by expert. An expert that can expect only a few of them
//! takes a batched GEMV, and any other a GEMM. Routers always take `gemv` in f32.
//!
//! For one token in int8, an MLP's first matrix takes `gemv_quantize`, which also quantises the second one's input.
//!
//! A GEMV's input is int8 when the weights are integers, the device has packed dot products, and quantising is either
//! free or pays for its dispatch. Exact precision rules out int8, f16 and cooperative matrices, so everything is then f32.
//!
//! Everything here is a pure function of the plan's settings and the shapes, so the same model with the same `Caps`
//! always gets the same kernels. A software device gets small tiles throughout, because its compiler takes minutes over
//! large ones.

use super::gemm::{self, EXPERT_TILE_TOKENS, WIDE_EXPERT_TILE_TOKENS};
use super::{Encoding, gemv};
use crate::gpu::Variant;
use crate::kernels::{Bucket, Matrix, PlanConfig, Routing};

/// When a matmul reads fewer bytes of weights than this, an int8 input saves less time than quantising it takes.
const INT8_WORTH_A_DISPATCH_BYTES: u64 = 3 << 20;
/// Up to so many tokens, the batched GEMV in int8 is faster than the int8 GEMM.
const MAX_INT8_GEMV_TOKENS: u32 = 32;

/// What selection has to know of a matmul's input.
#[derive(Clone, Copy)]
pub(super) struct InputState {
    /// The epsilon of a norm that no dispatch has applied yet, if the matmul could apply it.
    pub fusable_norm_epsilon: Option<f32>,
    /// Whether an int8 copy is current, or the input needs a dispatch anyway.
    pub int8_is_free: bool,
}

/// How a kernel reads its place from the grid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GridOrder {
    /// The tiles of weight rows are on x and y, and the tiles of tokens are on z.
    WeightRowsFirst,
    /// The tiles of tokens are on x, so that workgroups which read the same weights run together and share the cache.
    TokensFirst,
}

/// A matmul kernel with its tile.
pub(super) struct Kernel {
    pub variant: Variant,
    pub encoding: Encoding,
    /// The tokens that one workgroup computes.
    pub tile_tokens: u32,
    /// The weight rows that one workgroup computes.
    pub tile_rows: u32,
    /// So many workgroups share the columns of a tile, and `split_k_reduce` adds up their partial sums.
    pub k_splits: u32,
    pub grid_order: GridOrder,
    /// Whether a dense matmul reads the number of tokens from the step, and leaves out the rest of its last tile.
    pub skips_unused_tokens: bool,
}

/// Chooses the kernel for a dense matrix, or for a stack with a matrix for each head.
pub(super) fn for_dense(config: PlanConfig, matrix: &Matrix, input: InputState) -> Kernel {
    let tokens = config.bucket.capacity();
    let encoding = gemv_encoding(config, matrix, input, tokens);
    if let Some(coopmat) = config.coopmat()
        && tokens >= Bucket::MAX_SMALL
    {
        return gemm::skinny(config, matrix, coopmat).unwrap_or_else(|| gemm::dense(config, matrix));
    }
    if config.bucket.is_small() {
        return gemv::with_norm(config, matrix, input)
            .or_else(|| gemv::batched_dense(config, matrix, encoding))
            .unwrap_or_else(|| {
                gemv::plain(config, matrix, tokens.min(gemv::most_plain_tokens(config, matrix)), encoding)
            });
    }
    if tokens <= MAX_INT8_GEMV_TOKENS
        && encoding == Encoding::Int8
        && let Some(kernel) = gemv::batched_dense(config, matrix, encoding)
    {
        return kernel;
    }
    gemm::dense(config, matrix)
}

/// Chooses the kernel for a stack of experts.
pub(super) fn for_experts(config: PlanConfig, matrix: &Matrix, input: InputState, routing: &Routing) -> Kernel {
    let tile_tokens = routing.tile_tokens();
    if tile_tokens >= EXPERT_TILE_TOKENS {
        return gemm::experts(config, matrix, tile_tokens);
    }
    let encoding = gemv_encoding(config, matrix, input, config.bucket.capacity() * routing.top_k);
    gemv::batched_experts(config, matrix, tile_tokens, encoding)
        .unwrap_or_else(|| gemv::plain(config, matrix, tile_tokens, encoding))
}

/// Chooses the kernel for a router's matrix. It is too small to fill the device unless its tiles have few tokens.
pub(super) fn for_router(config: PlanConfig, matrix: &Matrix) -> Kernel {
    let tokens = config.bucket.capacity();
    gemv::plain(config, matrix, if tokens <= 64 { tokens.min(2) } else { 8 }, Encoding::F32)
}

/// Returns the encoding in which a dense matrix would like its input, for a producer that can write any.
pub(in crate::kernels) fn preferred_encoding(config: PlanConfig, matrix: &Matrix) -> Encoding {
    // A LoRA's matrices read the same input, and may want another encoding than the base matrix does.
    if config.with_lora && !matrix.loras.is_empty() {
        return Encoding::F32;
    }
    if matrix.column_order.is_some() {
        return Encoding::F32;
    }
    let input = InputState { fusable_norm_epsilon: None, int8_is_free: true };
    let encodings = matrix.by_format().into_iter().map(|view| for_dense(config, &view, input).encoding);
    encodings.reduce(|one, other| if one == other { one } else { Encoding::F32 }).unwrap_or(Encoding::F32)
}

/// Returns the most tokens of one expert that a workgroup takes, in a batch that is sorted by expert. A LoRA's
/// matrices are too small to gain from wide tiles.
pub(in crate::kernels) fn expert_tile_tokens(config: PlanConfig, experts: u32, top_k: u32, is_lora: bool) -> u32 {
    // On an H200, the batched GEMV is the faster up to about so many tokens for the average expert.
    let most_for_gemv = if config.coopmat().is_some() { 8 } else { 16 };
    // Each tile dequantises its expert's weights anew, which outweighs the products on large cooperative matrices.
    let may_be_wide = !is_lora && !config.caps.software && config.coopmat().is_some_and(|coopmat| coopmat.side == 16);
    match (config.bucket.capacity() * top_k).div_ceil(experts) {
        0..=4 => 4,
        average if average <= most_for_gemv => 8,
        WIDE_EXPERT_TILE_TOKENS.. if may_be_wide => WIDE_EXPERT_TILE_TOKENS,
        _ => EXPERT_TILE_TOKENS,
    }
}

/// Chooses between int8 and f32 for a GEMV in which `rows` input rows meet the matrix.
fn gemv_encoding(config: PlanConfig, matrix: &Matrix, input: InputState, rows: u32) -> Encoding {
    let is_possible = config.has_int8() && matrix.format.has_integer_codes();
    let pays = input.int8_is_free || u64::from(rows) * matrix.bytes() >= INT8_WORTH_A_DISPATCH_BYTES;
    if is_possible && pays { Encoding::Int8 } else { Encoding::F32 }
}
