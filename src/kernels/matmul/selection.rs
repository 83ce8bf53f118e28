//! Kernel selection: which kernel a matmul gets, and in what tiles.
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
//! | 9 to 16 | cooperative matrices, 4-bit weights | `gemm_q4_m16`, with split-K | f16 tiles |
//! | 9 to 16 | cooperative matrices | `gemm_coopmat`, in a narrow tile | f16 |
//! | 2 to 16 | long rows, on a real GPU | `gemv_batched` | int8 or f32 |
//! | 1 to 16 | | `gemv` | int8 or f32 |
//! | 17 or more | cooperative matrices | `gemm_coopmat` | f16 |
//! | 17 or more | integer weights, packed dot products | `gemm_int8` | int8 |
//! | 17 or more | | `gemm_tiled` | f32 |
//!
//! In a small batch, the tokens of a mixture of experts seldom share an expert, so each pair of a token and an expert
//! is a `gemv` of its own. In a large batch they are sorted by expert and take the last three rows. Routers always take
//! `gemv` in f32.
//!
//! A GEMV's input is int8 when the weights are integers, the device has packed dot products, and quantising is either free
//! or pays for its dispatch. Exact precision rules out int8 and cooperative matrices, so everything is then f32.
//!
//! Everything here is a pure function of the plan's settings and the shapes. Nothing is timed at run time, so the same
//! model on the same device always gets the same kernels. A software device gets small tiles throughout, because its
//! compiler takes minutes over large ones.

use super::Encoding;
use crate::gpu::{Cooperative, Variant};
use crate::kernels::plan_config::coopmat_variant;
use crate::kernels::{BLOCK, Bucket, Matrix, PlanConfig};

/// The GEMMs without cooperative matrices compute square tiles with this side.
const PORTABLE_TILE: u32 = 64;
/// A step of 512 tokens gives one expert a few dozen of them.
const EXPERT_TILE_TOKENS: u32 = 32;
/// A router's matrix is too small to fill the device with large tiles, so its tiles have at most so many tokens.
const ROUTER_TILE_TOKENS: u32 = 8;
/// Below this size, a matmul's time goes into starting it, and the shortest code is the fastest.
const SMALL_MATRIX_BYTES: u64 = 6 << 20;
/// When a matmul reads fewer bytes of weights than this, an int8 input saves less time than quantising it takes.
const INT8_WORTH_A_DISPATCH_BYTES: u64 = 3 << 20;
/// `gemm_q4_m16` reads so many columns at a time, even past the end of a row.
pub(super) const Q4_M16_ROUND_COLUMNS: u32 = 512;
const MAX_K_SPLITS: u32 = 8;
/// With more inputs in workgroup memory, too few workgroups of `gemv_batched` would run at once.
const MAX_STAGED_BYTES: u32 = 18 << 10;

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
}

/// Chooses the kernel for a dense matrix, or for a stack with a matrix for each head.
pub(super) fn for_dense(config: PlanConfig, matrix: &Matrix, input: InputState) -> Kernel {
    let Bucket::Small(tokens) = config.bucket else {
        return gemm(config, matrix, false);
    };
    let encoding = gemv_encoding(config, matrix, input, tokens);
    gemv_with_norm(config, matrix, input)
        .or_else(|| gemm_m16(config, matrix, tokens))
        .or_else(|| gemv_batched(config, matrix, tokens, encoding))
        .unwrap_or_else(|| gemv(config, matrix, tokens, encoding))
}

/// Chooses the kernel for a stack of experts, of which each token meets `top_k`.
pub(super) fn for_experts(config: PlanConfig, matrix: &Matrix, input: InputState, top_k: u32) -> Kernel {
    match config.bucket {
        Bucket::Small(tokens) => gemv(config, matrix, 1, gemv_encoding(config, matrix, input, tokens * top_k)),
        Bucket::Medium(_) | Bucket::Large => gemm(config, matrix, true),
    }
}

/// Chooses the kernel for a router's matrix.
pub(super) fn for_router(config: PlanConfig, matrix: &Matrix) -> Kernel {
    gemv(config, matrix, config.bucket.capacity().min(ROUTER_TILE_TOKENS), Encoding::F32)
}

/// Returns the encoding in which a dense matrix would like its input, for a producer that can write any.
pub(in crate::kernels) fn preferred_encoding(config: PlanConfig, matrix: &Matrix) -> Encoding {
    // A LoRA's matrices read the same input, and may want another encoding than the base matrix does.
    if config.with_lora && !matrix.loras.is_empty() {
        return Encoding::F32;
    }
    let input = InputState { fusable_norm_epsilon: None, int8_is_free: true };
    let encodings = matrix.by_format().into_iter().map(|view| for_dense(config, &view, input).encoding);
    encodings.reduce(|one, other| if one == other { one } else { Encoding::F32 }).unwrap_or(Encoding::F32)
}

/// Returns the most tokens of one expert that a GEMM workgroup takes.
pub(in crate::kernels) fn expert_tile_tokens(config: PlanConfig) -> u32 {
    if config.coopmat().is_some() { EXPERT_TILE_TOKENS } else { PORTABLE_TILE }
}

/// Chooses between int8 and f32 for a GEMV in which `rows` input rows meet the matrix.
fn gemv_encoding(config: PlanConfig, matrix: &Matrix, input: InputState, rows: u32) -> Encoding {
    let is_possible = config.allows_int8() && matrix.format.has_integer_codes();
    let pays = input.int8_is_free || u64::from(rows) * matrix.bytes() >= INT8_WORTH_A_DISPATCH_BYTES;
    if is_possible && pays { Encoding::Int8 } else { Encoding::F32 }
}

fn gemv(config: PlanConfig, matrix: &Matrix, tokens: u32, encoding: Encoding) -> Kernel {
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
    let variant =
        config.reduction("matmul/gemv", threads).switch("INT8", encoding == Encoding::Int8).int("TILE_ROWS", tile_rows);
    Kernel { variant, encoding, tile_tokens: tokens, tile_rows, k_splits: 1, grid_order: GridOrder::WeightRowsFirst }
}

/// Fuses the input's norm into a GEMV of one token. Quantised weights are too few bytes to hide that work behind.
fn gemv_with_norm(config: PlanConfig, matrix: &Matrix, input: InputState) -> Option<Kernel> {
    let epsilon = input.fusable_norm_epsilon?;
    if config.bucket != Bucket::of(1) || matrix.format.is_quantised() || matrix.bias.is_some() {
        return None;
    }
    let kernel = gemv(config, matrix, 1, Encoding::F32BeforeNorm);
    let variant = kernel.variant.switch("NORM", true).float("EPSILON", epsilon).int("WIDTH", matrix.columns);
    Some(Kernel { variant, ..kernel })
}

/// Stages the inputs of several tokens in workgroup memory, since reading them is a large part of the work. The matrix
/// must be dense, and its rows long enough to share out among the lanes.
fn gemv_batched(config: PlanConfig, matrix: &Matrix, tokens: u32, encoding: Encoding) -> Option<Kernel> {
    const LANES: u32 = 32;
    const LINES: u32 = 4;
    if tokens == 1 || config.caps.software || matrix.experts > 1 || matrix.row_packs() < LANES {
        return None;
    }
    let is_int8 = encoding == Encoding::Int8;
    let pack_columns = matrix.format.pack_weights();
    let token_bytes = LANES * if is_int8 { pack_columns + 4 } else { 4 * pack_columns };
    let tile_tokens = tokens.min(1 << (config.caps.workgroup_bytes.min(MAX_STAGED_BYTES) / token_bytes).ilog2());
    // More rows share each staged input, but a low matrix then has too few workgroups to keep memory busy.
    let thread_rows = if is_int8 && tile_tokens <= 4 && matrix.rows < 16384 { 2 } else { 4 };
    let variant = Variant::new("matmul/gemv_batched")
        .switch("INT8", is_int8)
        .int("LANES", LANES)
        .int("THREAD_GROUPS", LINES)
        .int("THREAD_ROWS", thread_rows);
    let tile_rows = LINES * thread_rows;
    Some(Kernel { variant, encoding, tile_tokens, tile_rows, k_splits: 1, grid_order: GridOrder::WeightRowsFirst })
}

/// Uses cooperative matrices for 9 to 16 tokens, whose sums are too many for a GEMV to keep up with memory.
fn gemm_m16(config: PlanConfig, matrix: &Matrix, tokens: u32) -> Option<Kernel> {
    let coopmat = config.coopmat()?;
    if tokens != Bucket::MAX_SMALL {
        return None;
    }
    let is_dense_q4 = matrix.format.pack_weights() == BLOCK && matrix.experts == 1;
    if is_dense_q4 && coopmat.vec4_pointers && coopmat.subgroup_threads <= 64 {
        return Some(gemm_q4_m16(matrix, coopmat));
    }
    let (depth, depth_warps) = if config.caps.software {
        (64, 2)
    } else if config.caps.workgroup_bytes >= 48 << 10 {
        (256, 8)
    } else {
        (128, 4)
    };
    let tile_rows = if config.caps.software { 16 } else { 32 };
    let fragments = Split { tokens: Bucket::MAX_SMALL / coopmat.side, rows: tile_rows / coopmat.side };
    let tile = CoopmatTile { warps: Split { tokens: 1, rows: 1 }, fragments, depth, depth_warps, max_stages: 4 };
    Some(tile.kernel(matrix, coopmat))
}

fn gemm_q4_m16(matrix: &Matrix, coopmat: Cooperative) -> Kernel {
    const TILE_ROWS: u32 = 32;
    const FILLING_WORKGROUPS: u32 = 512;
    let workgroups = matrix.rows.div_ceil(TILE_ROWS);
    let rounds = matrix.columns.div_ceil(Q4_M16_ROUND_COLUMNS);
    // Split-K makes enough workgroups to fill a large GPU, and ones short enough to end together. Each keeps two
    // rounds.
    let wanted = if workgroups < FILLING_WORKGROUPS { (FILLING_WORKGROUPS / workgroups).max(rounds / 16) } else { 1 };
    Kernel {
        variant: coopmat_variant("matmul/gemm_q4_m16", coopmat).int("THREADS", 4 * coopmat.subgroup_threads),
        encoding: Encoding::F16Tiles,
        tile_tokens: Bucket::MAX_SMALL,
        tile_rows: TILE_ROWS,
        k_splits: wanted.min(rounds / 2).clamp(1, MAX_K_SPLITS),
        grid_order: GridOrder::WeightRowsFirst,
    }
}

/// Chooses the kernel for a large batch. With `by_expert`, the tokens have been sorted into tiles of one expert each.
fn gemm(config: PlanConfig, matrix: &Matrix, by_expert: bool) -> Kernel {
    let Some(coopmat) = config.coopmat() else {
        let takes_int8 = config.has_int8_gemm() && matrix.format.has_integer_codes();
        return if takes_int8 { gemm_int8(matrix) } else { gemm_tiled() };
    };
    let side = coopmat.side;
    let has_small_tiles = by_expert || side == 8;
    let is_deep = matrix.columns.next_multiple_of(BLOCK).is_multiple_of(64)
        && (has_small_tiles || config.caps.workgroup_bytes >= 48 << 10);
    let (warps, fragments) = if config.caps.software {
        // A software compiler takes minutes over more than 2×2 fragments.
        let token_warps = if by_expert { EXPERT_TILE_TOKENS / (2 * side) } else { 2 };
        (Split { tokens: token_warps, rows: 2 }, Split { tokens: 2, rows: 2 })
    } else if by_expert {
        (Split { tokens: 1, rows: 4 }, Split { tokens: EXPERT_TILE_TOKENS / side, rows: 2 })
    } else if is_deep && !has_small_tiles {
        (Split { tokens: 2, rows: 4 }, Split { tokens: 4, rows: 2 })
    } else {
        (Split { tokens: 2, rows: 2 }, Split { tokens: 4, rows: 4 })
    };
    // An expert has few tokens, so more workgroups at once count for more than fewer barriers.
    let depth = if is_deep && !by_expert { 64 } else { 32 };
    let max_stages = if by_expert { 4 } else { 2 };
    CoopmatTile { warps, fragments, depth, depth_warps: 1, max_stages }.kernel(matrix, coopmat)
}

fn gemm_tiled() -> Kernel {
    Kernel {
        variant: Variant::new("matmul/gemm_tiled"),
        encoding: Encoding::F32,
        tile_tokens: PORTABLE_TILE,
        tile_rows: PORTABLE_TILE,
        k_splits: 1,
        grid_order: GridOrder::TokensFirst,
    }
}

fn gemm_int8(matrix: &Matrix) -> Kernel {
    let has_even_blocks = matrix.columns.div_ceil(BLOCK).is_multiple_of(2);
    // On an H200, larger tiles of a workgroup or of a thread are no faster, and they take more registers.
    let variant = Variant::new("matmul/gemm_int8")
        .int("TILE_ROWS", PORTABLE_TILE)
        .int("THREAD_TOKENS", 8)
        .int("THREAD_ROWS", 4)
        .int("STAGE_BLOCKS", if has_even_blocks { 2 } else { 1 });
    Kernel { variant, encoding: Encoding::Int8, ..gemm_tiled() }
}

/// A count along each side of an output tile.
#[derive(Clone, Copy)]
struct Split {
    tokens: u32,
    rows: u32,
}

/// The tile of `gemm_coopmat`.
struct CoopmatTile {
    /// The warps (subgroups) that share the output tile.
    warps: Split,
    /// The fragments that each warp accumulates.
    fragments: Split,
    /// The columns that are staged in workgroup memory at a time.
    depth: u32,
    /// The warps that share those columns.
    depth_warps: u32,
    /// The most stages that one fetch of weights may serve.
    max_stages: u32,
}

impl CoopmatTile {
    fn kernel(self, matrix: &Matrix, coopmat: Cooperative) -> Kernel {
        let Self { warps, fragments, depth, depth_warps, .. } = self;
        let variant = coopmat_variant("matmul/gemm_coopmat", coopmat)
            .int("THREADS", warps.tokens * warps.rows * depth_warps * coopmat.subgroup_threads)
            .int("TILE_K", depth)
            .int("WARPS_K", depth_warps)
            .int("STAGES", self.stages_per_fetch(matrix))
            .int("WARPS_M", warps.tokens)
            .int("WARPS_N", warps.rows)
            .int("FRAGMENTS_M", fragments.tokens)
            .int("FRAGMENTS_N", fragments.rows);
        Kernel {
            variant,
            encoding: Encoding::F16,
            tile_tokens: warps.tokens * fragments.tokens * coopmat.side,
            tile_rows: warps.rows * fragments.rows * coopmat.side,
            k_splits: 1,
            grid_order: GridOrder::TokensFirst,
        }
    }

    /// Each stage takes at least 8 values of a pack. A row's last fetch may reach past its end, which must waste
    /// little.
    fn stages_per_fetch(&self, matrix: &Matrix) -> u32 {
        let most = self.max_stages.min(matrix.format.pack_weights() / 8);
        let waste = |stages: u32| matrix.columns.next_multiple_of(self.depth.max(64) * stages) - matrix.columns;
        [4, 2].into_iter().find(|stages| *stages <= most && waste(*stages) <= matrix.columns / 16).unwrap_or(1)
    }
}
