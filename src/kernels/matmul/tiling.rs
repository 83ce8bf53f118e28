//! Which kernel a product gets, and in what tiles.

use crate::gpu::{Cooperative, Variant};
use crate::kernels::norm::norm_quantize::Encoding;
use crate::kernels::{BLOCK, Bucket, Matrix, Operand, Precision, Recorder};

const PORTABLE_TILE: u32 = 64;
/// A step of 512 rows gives an expert a few dozen.
const EXPERT_TILE_TOKENS: u32 = 32;
/// Below this size, a product's time goes into starting it, and the shortest code is the fastest.
const SMALL_MATRIX_BYTES: u64 = 6 << 20;
/// What `gemm_q4_m16` reads at a time, even past the end of a row.
pub(in crate::kernels) const BATCH_ROUND_COLUMNS: u32 = 512;
const MOST_SPLITS: u32 = 8;
/// With more inputs in workgroup memory, too few workgroups of `gemv_batched` would run at once.
const MOST_STAGED_BYTES: u32 = 18 << 10;

pub(in crate::kernels) struct Tiling {
    pub variant: Variant,
    pub encoding: Encoding,
    /// Of one workgroup.
    pub tokens: u32,
    pub rows: u32,
    /// So many workgroups would best share a row's columns, and leave parts of its sums for another dispatch to add up.
    pub splits: u32,
    pub is_few: bool,
}

impl Recorder<'_> {
    pub(in crate::kernels) fn few_tiling(&self, matrix: &Matrix, tokens: u32, encoding: Encoding) -> Tiling {
        let packs = matrix.row_packs();
        let unpacks = encoding == Encoding::Floats && matrix.format.code_bits() < 16;
        let is_small = matrix.bytes() < SMALL_MATRIX_BYTES;
        // Every row and token takes a register, and without subgroups a place in workgroup memory for each thread.
        let most_sums = if self.caps.subgroups { 64 } else { 32 };
        // More rows share each load of the inputs, which matters when those outweigh the weights.
        let most_rows = match (unpacks, is_small) {
            (true, false) if tokens == 1 => 8,
            (true, false) => 4,
            (false, _) if tokens > 1 || packs < 64 || encoding == Encoding::BeforeNorm => 4,
            _ => 2,
        };
        // Memory is kept busy by many threads that each ask for one pack of every row.
        let most_threads = if tokens > 2 { 32 } else { 256 };
        let rounds = packs.div_ceil(most_threads);
        let (variant, threads) = self.reducing("matmul/gemv", packs.div_ceil(rounds).next_multiple_of(32));
        // A thread finishes two sums at most.
        let rows = (most_sums.min(2 * threads) / tokens).min(most_rows);
        let variant = variant.switch("BYTES", encoding == Encoding::Bytes).int("TILE_ROWS", rows);
        Tiling { variant, encoding, tokens, rows, splits: 1, is_few: true }
    }

    /// For one row, if the product can apply its norm. Quantised weights are too few bytes to hide that work behind.
    pub(in crate::kernels) fn norming_tiling(&self, matrix: &Matrix, input: &Operand) -> Option<Tiling> {
        let fits = self.bucket == Bucket::of(1) && matrix.format.code_bits() >= 16 && matrix.bias.is_none();
        let norm = input.pending_norm().filter(|_| fits)?;
        let tiling = self.few_tiling(matrix, 1, Encoding::BeforeNorm);
        let variant = tiling.variant.switch("NORM", true).float("EPSILON", norm.epsilon).int("WIDTH", input.width());
        Some(Tiling { variant, ..tiling })
    }

    /// For a dense matrix whose rows are long enough to share out, if reading the inputs is a large part of the work.
    pub(in crate::kernels) fn several_tiling(
        &self,
        matrix: &Matrix,
        tokens: u32,
        encoding: Encoding,
    ) -> Option<Tiling> {
        const LANES: u32 = 32;
        const LINES: u32 = 4;
        if tokens == 1 || self.caps.software || matrix.experts > 1 || matrix.row_packs() < LANES {
            return None;
        }
        let (bytes, pack_columns) = (encoding == Encoding::Bytes, 128 / matrix.format.code_bits());
        let token_bytes = LANES * if bytes { pack_columns + 4 } else { 4 * pack_columns };
        let tokens = tokens.min(1 << (self.caps.workgroup_bytes.min(MOST_STAGED_BYTES) / token_bytes).ilog2());
        // More rows share each staged input, but a low matrix then has too few workgroups to keep memory busy.
        let thread_rows = if bytes && tokens <= 4 && matrix.rows < 16384 { 2 } else { 4 };
        let variant = Variant::new("matmul/gemv_batched")
            .switch("BYTES", bytes)
            .int("LANES", LANES)
            .int("LINES", LINES)
            .int("THREAD_ROWS", thread_rows);
        Some(Tiling { variant, encoding, tokens, rows: LINES * thread_rows, splits: 1, is_few: true })
    }

    pub(in crate::kernels) fn many_tiling(&self, matrix: &Matrix, experts: bool) -> Tiling {
        let Some(cooperative) = self.cooperative() else {
            let variant = Variant::new("matmul/gemm_tiled");
            return Tiling {
                variant,
                encoding: Encoding::Floats,
                tokens: PORTABLE_TILE,
                rows: PORTABLE_TILE,
                splits: 1,
                is_few: false,
            };
        };
        let side = cooperative.side;
        let small = experts || side == 8;
        let deep = matrix.columns.next_multiple_of(BLOCK).is_multiple_of(64)
            && (small || self.caps.workgroup_bytes >= 48 << 10);
        let (teams, fragments) = match () {
            // A software compiler takes minutes over more than 2×2 fragments.
            _ if self.caps.software => ([if experts { EXPERT_TILE_TOKENS / (2 * side) } else { 2 }, 2], [2, 2]),
            _ if experts => ([1, 4], [EXPERT_TILE_TOKENS / side, 2]),
            _ if deep && !small => ([2, 4], [4, 2]),
            _ => ([2, 2], [4, 4]),
        };
        // An expert has few tokens, so more workgroups at once count for more than fewer barriers.
        let depth = if deep && !experts { 64 } else { 32 };
        let stages = if experts { 4 } else { 2 };
        FragmentTile { teams, fragments, depth, depth_teams: 1, stages }.tiling(matrix, cooperative)
    }

    /// For 9 to 16 rows, whose sums are too many for the few-row kernel to keep up with memory.
    pub(in crate::kernels) fn batch_tiling(&self, matrix: &Matrix, tokens: u32) -> Option<Tiling> {
        let cooperative = self.cooperative().filter(|_| tokens == Bucket::MOST_FEW)?;
        if cooperative.quad_pointers
            && cooperative.subgroup_threads <= 64
            && matrix.format.code_bits() == 4
            && matrix.experts == 1
        {
            return Some(strip_tiling(matrix, cooperative));
        }
        let (depth, depth_teams) = match () {
            _ if self.caps.software => (64, 2),
            _ if self.caps.workgroup_bytes >= 48 << 10 => (256, 8),
            _ => (128, 4),
        };
        let rows = if self.caps.software { 16 } else { 32 };
        let fragments = [Bucket::MOST_FEW, rows].map(|length| length / cooperative.side);
        Some(FragmentTile { teams: [1, 1], fragments, depth, depth_teams, stages: 4 }.tiling(matrix, cooperative))
    }

    /// The most choices of one expert that a workgroup of the many-row products takes.
    pub(in crate::kernels) fn expert_tile_tokens(&self) -> u32 {
        self.cooperative().map_or(PORTABLE_TILE, |_| EXPERT_TILE_TOKENS)
    }

    /// The cooperative matrices, if the precision allows their f16.
    pub(in crate::kernels) fn cooperative(&self) -> Option<Cooperative> {
        self.caps.cooperative.filter(|_| self.precision == Precision::Fast)
    }
}

/// The shape of `shaders/matmul/gemm_q4_m16.wgsl`.
fn strip_tiling(matrix: &Matrix, cooperative: Cooperative) -> Tiling {
    const ROWS: u32 = 32;
    const FILLING_WORKGROUPS: u32 = 512;
    let variant = on_fragments("matmul/gemm_q4_m16", cooperative).int("THREADS", 4 * cooperative.subgroup_threads);
    let (workgroups, rounds) = (matrix.rows.div_ceil(ROWS), matrix.columns.div_ceil(BATCH_ROUND_COLUMNS));
    // Workgroups enough to fill a large GPU, and short enough to end together, while each has two rounds to go.
    let wanted = if workgroups < FILLING_WORKGROUPS { (FILLING_WORKGROUPS / workgroups).max(rounds / 16) } else { 1 };
    let splits = wanted.min(rounds / 2).clamp(1, MOST_SPLITS);
    Tiling { variant, encoding: Encoding::HalfTiles, tokens: Bucket::MOST_FEW, rows: ROWS, splits, is_few: true }
}

/// The shape of `shaders/matmul/gemm_coopmat.wgsl`. Pairs are [along the tokens, along the weight rows].
struct FragmentTile {
    teams: [u32; 2],
    fragments: [u32; 2],
    depth: u32,
    depth_teams: u32,
    /// The most for one fetch.
    stages: u32,
}

impl FragmentTile {
    fn tiling(self, matrix: &Matrix, cooperative: Cooperative) -> Tiling {
        let Self { teams, fragments, depth, depth_teams, .. } = self;
        let variant = on_fragments("matmul/gemm_coopmat", cooperative)
            .int("THREADS", teams[0] * teams[1] * depth_teams * cooperative.subgroup_threads)
            .int("DEPTH", depth)
            .int("DEPTH_TEAMS", depth_teams)
            .int("STAGES", self.stages_per_fetch(matrix))
            .int("TOKEN_TEAMS", teams[0])
            .int("ROW_TEAMS", teams[1])
            .int("TOKEN_FRAGMENTS", fragments[0])
            .int("ROW_FRAGMENTS", fragments[1]);
        let [tokens, rows] = [0, 1].map(|axis| teams[axis] * fragments[axis] * cooperative.side);
        Tiling { variant, encoding: Encoding::Halves, tokens, rows, splits: 1, is_few: false }
    }

    /// Each stage takes two quads or more of a pack. A row's last fetch may reach past its end, which must waste little.
    fn stages_per_fetch(&self, matrix: &Matrix) -> u32 {
        let most = self.stages.min(16 / matrix.format.code_bits());
        let waste = |stages: u32| matrix.columns.next_multiple_of(self.depth.max(64) * stages) - matrix.columns;
        [4, 2].into_iter().find(|stages| *stages <= most && waste(*stages) <= matrix.columns / 16).unwrap_or(1)
    }
}

/// A kernel that imports `lib/fragments`.
pub(in crate::kernels) fn on_fragments(file: &'static str, cooperative: Cooperative) -> Variant {
    Variant::new(file).switch("SIDE_16", cooperative.side == 16).switch("QUAD_STAGING", cooperative.quad_pointers)
}
