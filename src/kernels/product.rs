//! Products of a weight matrix and activations, and the choice among their kernels.

use super::matrix::Shard;
use super::prepare::Encoding;
use super::tuning::tune;
use super::{Bucket, Extent, Matrix, Operand, Precision, Recorder, Tensor};
use crate::Result;
use crate::gpu::{Cooperative, Dispatch, Variant, folded};

/// What becomes of `y = W·x + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// `output = y`
    Store,
    /// `output += y`
    Add,
    /// `output[i] = silu(y[2i]) · y[2i + 1]`
    SwiGlu,
}

/// Below this size, int8 inputs save less time than the dispatch that makes them takes.
const BYTES_WORTH_A_DISPATCH: u64 = 4 << 20;

impl Recorder<'_> {
    pub fn product(&mut self, matrix: &Matrix, input: &mut Operand, epilogue: Epilogue, output: &Tensor) -> Result<()> {
        let encoding = self.encoding_for(matrix, input);
        let input = self.encoded(input, encoding)?;
        for shard in &matrix.shards {
            let mut dispatch = match (self.bucket, self.caps.cooperative) {
                (_, Some(cooperative)) if encoding == Encoding::Halves => self.cooperative(matrix, shard, cooperative),
                (Bucket::Few(tokens), _) => self.few(matrix, shard, tokens, encoding),
                (Bucket::Many, _) => many(shard),
            };
            dispatch.variant = matrix
                .specialise(dispatch.variant, shard)
                .switch("BIAS", matrix.bias.is_some())
                .switch("ADD", epilogue == Epilogue::Add)
                .switch("SWIGLU", epilogue == Epilogue::SwiGlu)
                .int("OUTPUT_STRIDE", output.stride());
            let bytes = u64::from(shard.rows) * matrix.format.row_bytes(matrix.columns);
            let dispatch = shard.bind(input.bind(dispatch)).bind("bias", &matrix.bias).bind("output", &output.buffer);
            self.push(dispatch.reading(&format!("{}x{}", shard.rows, matrix.columns), bytes));
        }
        Ok(())
    }

    fn encoding_for(&self, matrix: &Matrix, input: &Operand) -> Encoding {
        let worth_it = |tokens: u32| {
            !input.is_plain()
                || u64::from(tokens) * matrix.bytes() >= u64::from(tune("WORTH", BYTES_WORTH_A_DISPATCH as u32))
        };
        match self.bucket {
            _ if self.precision == Precision::Exact => Encoding::Floats,
            Bucket::Few(tokens) if self.caps.packed_dot && matrix.format.is_quantised() && worth_it(tokens) => {
                Encoding::Bytes
            }
            Bucket::Many if self.caps.cooperative.is_some() => Encoding::Halves,
            _ => Encoding::Floats,
        }
    }

    fn few(&self, matrix: &Matrix, shard: &Shard, tokens: u32, encoding: Encoding) -> Dispatch<Extent> {
        // More rows share each load of the inputs, but every row and token takes a register and a place to add up in.
        let wanted_rows = if encoding == Encoding::Floats && matrix.format.is_quantised() { 8 } else { 4 };
        let tile_rows = tune("TILE_ROWS", wanted_rows).min(tune("SUMS", 32) / tokens);
        let idle_threads = |threads: &u32| matrix.row_packs().next_multiple_of(*threads);
        let threads = [128, 96, 64, 32].into_iter().min_by_key(idle_threads).unwrap_or(32);
        let (variant, _) = self.reducing("product_few", tune("FEW_THREADS", threads));
        let variant = variant
            .switch("BYTES", encoding == Encoding::Bytes)
            .int("BUNDLE", tune("BUNDLE", 1))
            .int("TOKENS", tokens)
            .int("TILE_ROWS", tile_rows);
        let grid = folded(shard.rows.div_ceil(tile_rows));
        Dispatch::new(variant, move |_| grid)
    }

    fn cooperative(&self, matrix: &Matrix, shard: &Shard, cooperative: Cooperative) -> Dispatch<Extent> {
        let Cooperative { side, subgroup_threads } = cooperative;
        // A software compiler takes minutes over more than 2×2 fragments.
        let fragments = if self.caps.software { [2, 2] } else { [tune("TF", 4), tune("RF", 4)] };
        let teams = [tune("TT", 2), tune("RT", 2)];
        let [tile_tokens, tile_rows] = [0, 1].map(|axis| teams[axis] * fragments[axis] * side);
        let depth = if matrix.columns.next_multiple_of(32).is_multiple_of(64) { tune("DEPTH", 32) } else { 32 };
        let variant = Variant::new("product_cooperative")
            .switch("SIDE_16", side == 16)
            .int("THREADS", teams[0] * teams[1] * subgroup_threads)
            .int("DEPTH", depth)
            .int("TOKEN_TEAMS", teams[0])
            .int("ROW_TEAMS", teams[1])
            .int("TOKEN_FRAGMENTS", fragments[0])
            .int("ROW_FRAGMENTS", fragments[1]);
        tiled(variant, tile_tokens, shard.rows.div_ceil(tile_rows))
    }
}

fn many(shard: &Shard) -> Dispatch<Extent> {
    const TILE: u32 = 64;
    tiled(Variant::new("product_many"), TILE, shard.rows.div_ceil(TILE))
}

/// The tiles of one set of weight rows are neighbours in the grid, so that they find those rows in the cache.
fn tiled(variant: Variant, tile_tokens: u32, row_tiles: u32) -> Dispatch<Extent> {
    Dispatch::new(variant, move |extent: &Extent| [extent.rows.div_ceil(tile_tokens), row_tiles, 1])
}
