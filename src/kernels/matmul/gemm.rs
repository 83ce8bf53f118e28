//! The tiles of the GEMM kernels, which serve many tokens and reuse their operands from workgroup memory.
//!
//! The sizes were timed on an H200. Its driver keeps about 48 KiB of workgroup memory in use on each multiprocessor, so a
//! larger tile costs occupancy. How many workgroups a matmul is split into follows the device's size.

use super::Encoding;
use super::selection::{GridOrder, Kernel};
use crate::gpu::{Cooperative, Variant};
use crate::kernels::plan_config::coopmat_variant;
use crate::kernels::{BLOCK, Bucket, Format, Matrix, PlanConfig};

/// A step of 512 tokens gives one expert a few dozen of them.
pub(super) const EXPERT_TILE_TOKENS: u32 = 32;
/// Among few experts, each gets enough to fill a tile of twice as many.
pub(super) const WIDE_EXPERT_TILE_TOKENS: u32 = 64;
/// With more tokens, the activations no longer fit the registers of `gemm_skinny`.
pub(super) const MAX_SKINNY_TOKENS: u32 = 32;
/// `gemm_skinny` reads so many columns at a time, even past the end of a row.
pub(super) const SKINNY_ROUND_COLUMNS: u32 = 512;
const MAX_K_SPLITS: u32 = 8;
/// A shorter split would spend most of its time starting and storing its sums.
const MIN_SPLIT_COLUMNS: u32 = 512;
/// From so many columns on, half a wave of tiles takes longer than adding up two partial sums.
const HALF_WAVE_COLUMNS: u32 = 4096;

/// Returns the GEMM for a dense matrix, or for a stack with a matrix for each head.
pub(super) fn dense(config: PlanConfig, matrix: &Matrix) -> Kernel {
    let tokens = config.bucket.capacity();
    let kernel = match config.coopmat() {
        Some(coopmat) if config.bucket.is_small() => {
            return narrow_coopmat_tile(config, coopmat).kernel(matrix, coopmat);
        }
        Some(coopmat) => coopmat_tile(config, matrix, coopmat, tokens).kernel(matrix, coopmat),
        None => without_coopmat(config, matrix, Split { tokens: tokens.min(64), rows: 64 }),
    };
    // Skipping slows full tiles down, by 4% on cooperative matrices and by up to a third otherwise. Only a medium batch
    // can make up for that.
    let kernel = Kernel { skips_unused_tokens: config.bucket != Bucket::Large, ..kernel };
    if matrix.experts > 1 {
        return kernel;
    }
    // The larger a tile is, the fewer workgroups run at once.
    let filling = config.caps.filling_workgroups / (kernel.tile_tokens.div_ceil(64) * kernel.tile_rows.div_ceil(64));
    let workgroups = tokens.div_ceil(kernel.tile_tokens) * matrix.rows.div_ceil(kernel.tile_rows);
    // The tiles of a full step take longer over each column, so shorter splits pay.
    let min_columns = if config.bucket == Bucket::Large { MIN_SPLIT_COLUMNS / 2 } else { MIN_SPLIT_COLUMNS };
    let k_splits = (filling / workgroups).min(matrix.columns / min_columns).clamp(1, MAX_K_SPLITS);
    // Tiles that fill the device one and a half times would leave it half idle in their second wave.
    let has_half_wave = (filling + 1..=filling * 3 / 2).contains(&workgroups) && matrix.columns >= HALF_WAVE_COLUMNS;
    Kernel { k_splits: if has_half_wave { 2 } else { k_splits }, ..kernel }
}

/// Returns the GEMM for tokens that have been sorted into tiles of one expert each.
pub(super) fn experts(config: PlanConfig, matrix: &Matrix, tokens: u32) -> Kernel {
    match config.coopmat() {
        Some(coopmat) => coopmat_tile(config, matrix, coopmat, tokens).kernel(matrix, coopmat),
        None => without_coopmat(config, matrix, Split { tokens, rows: 128 }),
    }
}

/// Returns `gemm_skinny`, if the batch and the matrix suit it.
pub(super) fn skinny(config: PlanConfig, matrix: &Matrix, coopmat: Cooperative) -> Option<Kernel> {
    let tokens = config.bucket.capacity();
    let suits_matrix = matrix.format.pack_weights() == BLOCK && matrix.experts == 1;
    if tokens > MAX_SKINNY_TOKENS || !suits_matrix || !coopmat.vec4_pointers || coopmat.subgroup_threads > 64 {
        return None;
    }
    // Every workgroup reads all activations, so with twice the tokens it takes twice the rows, and twice the registers.
    // A grouped format's packs take more registers, so with twice the rows only one workgroup would fit a multiprocessor.
    let has_large_packs = matches!(matrix.format, Format::Grouped(_));
    let strips = if config.caps.software || has_large_packs { 2 } else { tokens / 8 };
    let tile_rows = 16 * strips;
    let (workgroups, filling) = (matrix.rows.div_ceil(tile_rows), config.caps.filling_workgroups * 16 / tokens);
    let rounds = matrix.columns.div_ceil(SKINNY_ROUND_COLUMNS);
    // Split-K makes enough workgroups to fill the device, and ones short enough to end together. Each keeps two rounds.
    let wanted = if workgroups < filling { (filling / workgroups).max(rounds / 16) } else { 1 };
    // A strip has 256 packs in a round, and each thread needs one.
    let max_threads = if config.caps.software { 64 } else { 256 };
    let token_warps = (max_threads / (4 * coopmat.subgroup_threads)).clamp(1, tokens / 16);
    let variant = coopmat_variant("matmul/gemm_skinny", coopmat).int("TOKEN_WARPS", token_warps);
    Some(Kernel {
        variant: variant.int("THREADS", 4 * token_warps * coopmat.subgroup_threads).int("STRIPS", strips),
        encoding: Encoding::F16Tiles,
        tile_tokens: tokens,
        tile_rows,
        k_splits: wanted.min(rounds / 2).clamp(1, MAX_K_SPLITS),
        grid_order: GridOrder::WeightRowsFirst,
        skips_unused_tokens: false,
    })
}

fn kernel(variant: Variant, encoding: Encoding, tile: Split) -> Kernel {
    Kernel {
        variant,
        encoding,
        tile_tokens: tile.tokens,
        tile_rows: tile.rows,
        k_splits: 1,
        grid_order: GridOrder::TokensFirst,
        skips_unused_tokens: false,
    }
}

/// Multiplies integer weights on packed int8 or f16 arithmetic if the device has either, and anything else in f32.
fn without_coopmat(config: PlanConfig, matrix: &Matrix, tile: Split) -> Kernel {
    let may_pack = !config.is_exact() && matrix.format.has_integer_codes();
    let (file, encoding, stage_blocks) = if may_pack && config.caps.packed_dot {
        let has_even_blocks = matrix.columns.div_ceil(BLOCK).is_multiple_of(2);
        ("matmul/gemm_int8", Encoding::Int8, if has_even_blocks { 2 } else { 1 })
    } else if may_pack && config.caps.packed_f16 {
        // Two blocks of f16 would exceed the workgroup memory that every device has.
        ("matmul/gemm_f16", Encoding::F16, 1)
    } else {
        return kernel(Variant::new("matmul/gemm_tiled"), Encoding::F32, Split { rows: 64, ..tile });
    };
    const THREADS: u32 = 128;
    const THREAD_ROWS: u32 = 4;
    let variant = Variant::new(file)
        .int("TILE_ROWS", tile.rows)
        .int("THREAD_TOKENS", tile.tokens * tile.rows / (THREADS * THREAD_ROWS))
        .int("THREAD_ROWS", THREAD_ROWS)
        .int("STAGE_BLOCKS", stage_blocks);
    kernel(variant, encoding, tile)
}

/// Returns a tile of 16 tokens. It has few rows, and its warps split the columns.
fn narrow_coopmat_tile(config: PlanConfig, coopmat: Cooperative) -> CoopmatTile {
    let (depth, depth_warps) = if config.caps.software {
        (64, 2)
    } else if config.caps.workgroup_bytes >= 48 << 10 {
        (256, 8)
    } else {
        (128, 4)
    };
    let tile_rows = if config.caps.software { 16 } else { 32 };
    let fragments = Split { tokens: Bucket::MAX_SMALL / coopmat.side, rows: tile_rows / coopmat.side };
    CoopmatTile { warps: Split { tokens: 1, rows: 1 }, fragments, depth, depth_warps, max_stages: 4 }
}

/// Returns the tile for 32 or more tokens.
fn coopmat_tile(config: PlanConfig, matrix: &Matrix, coopmat: Cooperative, tokens: u32) -> CoopmatTile {
    let side = coopmat.side;
    // With few tokens, more workgroups at once count for more than fewer barriers.
    let has_few_tokens = tokens <= 4 * side;
    let is_deep = !has_few_tokens
        && matrix.columns.next_multiple_of(BLOCK).is_multiple_of(64)
        && (side == 8 || config.caps.workgroup_bytes >= 48 << 10);
    let (warps, fragments) = if config.caps.software {
        // A software compiler takes minutes over more than 2×2 fragments.
        (Split { tokens: 16 / side, rows: 2 }, Split { tokens: 2, rows: 2 })
    } else if has_few_tokens {
        (Split { tokens: 1, rows: 4 }, Split { tokens: tokens / side, rows: 2 })
    } else if is_deep && side == 16 {
        (Split { tokens: 2, rows: 4 }, Split { tokens: 4, rows: 2 })
    } else {
        (Split { tokens: 2, rows: 2 }, Split { tokens: 4, rows: 4 })
    };
    let depth = if is_deep { 64 } else { 32 };
    CoopmatTile { warps, fragments, depth, depth_warps: 1, max_stages: if has_few_tokens { 4 } else { 2 } }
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
        let tile = Split {
            tokens: warps.tokens * fragments.tokens * coopmat.side,
            rows: warps.rows * fragments.rows * coopmat.side,
        };
        kernel(variant, Encoding::F16, tile)
    }

    /// Each stage takes at least 8 values of a pack. A row's last fetch may reach past its end, which must waste
    /// little.
    fn stages_per_fetch(&self, matrix: &Matrix) -> u32 {
        let most = self.max_stages.min(matrix.format.pack_weights() / 8);
        let waste = |stages: u32| matrix.columns.next_multiple_of(self.depth.max(64) * stages) - matrix.columns;
        // With one stage, a fetch of narrow experts would use only half of each sector of memory that it reads.
        let is_two_exact = matrix.experts > 1 && matrix.columns >= 512 && matrix.columns.is_multiple_of(2 * self.depth);
        let least = if is_two_exact { most.clamp(1, 2) } else { 1 };
        [4, 2].into_iter().find(|stages| *stages <= most && waste(*stages) <= matrix.columns / 16).unwrap_or(least)
    }
}
