//! Which kernel a product gets, and in what tiles.

use super::prepare::Encoding;
use super::tuning::tune;
use super::{BLOCK, Matrix, Precision, Recorder};
use crate::gpu::{Cooperative, Variant};

const PORTABLE_TILE: u32 = 64;
/// A step of 512 rows gives an expert a few dozen.
const EXPERT_TILE_TOKENS: u32 = 32;

pub(super) struct Tiling {
    pub variant: Variant,
    pub encoding: Encoding,
    /// Of one workgroup.
    pub tokens: u32,
    pub rows: u32,
    pub is_few: bool,
}

impl Recorder<'_> {
    pub(super) fn few_tiling(&self, matrix: &Matrix, tokens: u32, encoding: Encoding) -> Tiling {
        let packs = matrix.row_packs();
        // Memory is kept busy by many threads that each ask for all they need at once.
        let unpacks = encoding == Encoding::Floats && matrix.format.code_bits() < 16;
        let bundle = if tokens <= 2 && packs > 32 && !unpacks { tune("BUNDLE", 2) } else { 1 };
        // Every row and token takes a register, and without subgroups a place in workgroup memory for each thread.
        let most_sums = if self.caps.subgroups { tune("SUMS", 64) } else { 32 };
        // More rows share each load of the inputs, which matters when those outweigh the weights.
        let wanted_rows = match () {
            _ if unpacks => tune("FLOAT_ROWS", if matrix.bytes() < 4 << 20 { 2 } else { 4 }),
            _ if tokens == 1 && packs >= 64 => tune("TILE_ROWS", 2),
            _ => tune("MULTI_ROWS", 4),
        };
        let rows = wanted_rows.min(most_sums / tokens);
        let most_threads =
            if tokens > 2 { tune("MULTI_THREADS", 32) } else { (2048 / (rows * tokens)).min(tune("FEW_THREADS", 256)) };
        let rounds = packs.div_ceil(bundle * most_threads);
        let (variant, _) = self.reducing("product_few", packs.div_ceil(bundle * rounds).next_multiple_of(32));
        let variant = variant.switch("BYTES", encoding == Encoding::Bytes).int("BUNDLE", bundle).int("TILE_ROWS", rows);
        Tiling { variant, encoding, tokens, rows, is_few: true }
    }

    pub(super) fn many_tiling(&self, matrix: &Matrix, experts: bool) -> Tiling {
        let Some(cooperative) = self.cooperative() else {
            let variant = Variant::new("product_many");
            return Tiling {
                variant,
                encoding: Encoding::Floats,
                tokens: PORTABLE_TILE,
                rows: PORTABLE_TILE,
                is_few: false,
            };
        };
        let side = cooperative.side;
        let small = experts || side == 8;
        let deep = matrix.columns.next_multiple_of(BLOCK).is_multiple_of(64)
            && (small || self.caps.workgroup_bytes >= 48 << 10);
        // Each is [along the tokens, along the weight rows].
        let (teams, fragments) = match () {
            // A software compiler takes minutes over more than 2×2 fragments.
            _ if self.caps.software => ([if experts { EXPERT_TILE_TOKENS / (2 * side) } else { 2 }, 2], [2, 2]),
            _ if experts => ([1, tune("ERT", 4)], [EXPERT_TILE_TOKENS / side, tune("ERF", 2)]),
            _ if deep && !small => ([tune("TT", 2), tune("RT", 4)], [tune("TF", 4), tune("RF", 2)]),
            _ => ([2, 2], [4, 4]),
        };
        let variant = on_fragments("product_cooperative", cooperative)
            .int("THREADS", teams[0] * teams[1] * cooperative.subgroup_threads)
            .int("DEPTH", if deep { 64 } else { 32 })
            .int("STAGES", stages_per_fetch(matrix, if experts { tune("ESTAGES", 4) } else { tune("STAGES", 2) }))
            .int("TOKEN_TEAMS", teams[0])
            .int("ROW_TEAMS", teams[1])
            .int("TOKEN_FRAGMENTS", fragments[0])
            .int("ROW_FRAGMENTS", fragments[1]);
        let [tokens, rows] = [0, 1].map(|axis| teams[axis] * fragments[axis] * side);
        Tiling { variant, encoding: Encoding::Halves, tokens, rows, is_few: false }
    }

    /// The most choices of one expert that a workgroup of the many-row products takes.
    pub(super) fn expert_tile_tokens(&self) -> u32 {
        self.cooperative().map_or(PORTABLE_TILE, |_| EXPERT_TILE_TOKENS)
    }

    /// The cooperative matrices, if the precision allows their f16.
    pub(super) fn cooperative(&self) -> Option<Cooperative> {
        self.caps.cooperative.filter(|_| self.precision == Precision::Fast)
    }
}

/// Each stage takes two quads or more of a pack. A row's last fetch may reach past its end, which must waste little.
fn stages_per_fetch(matrix: &Matrix, wanted: u32) -> u32 {
    let fits = |stages: &u32| matrix.columns.next_multiple_of(64 * stages) <= matrix.columns + matrix.columns / 16;
    [4, 2].into_iter().filter(|stages| *stages <= wanted.min(16 / matrix.format.code_bits())).find(fits).unwrap_or(1)
}

/// A kernel that imports `lib/fragments`.
pub(super) fn on_fragments(file: &'static str, cooperative: Cooperative) -> Variant {
    Variant::new(file).switch("SIDE_16", cooperative.side == 16).switch("QUAD_STAGING", cooperative.quad_pointers)
}
