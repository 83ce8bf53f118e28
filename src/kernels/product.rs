//! Products of a weight matrix and activations.

use super::experts::Routing;
use super::prepare::Encoding;
use super::tiling::Tiling;
use super::tuning::tune;
use super::{Bucket, Extent, Matrix, Operand, Precision, Recorder, Tensor};
use crate::Result;
use crate::gpu::{Dispatch, folded};

/// What becomes of `y = W·x + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// `output = y`
    Store,
    /// `output += y`
    Add,
    /// `output[i] = silu(y[2i]) · y[2i + 1]`
    SwiGlu,
    /// `output = max(y, 0)²`
    ReluSquared,
}

impl Epilogue {
    pub fn output_width(self, matrix: &Matrix) -> u32 {
        if self == Self::SwiGlu { matrix.rows / 2 } else { matrix.rows }
    }
}

/// Below this size, int8 inputs save less time than the dispatch that makes them takes.
const BYTES_WORTH_A_DISPATCH: u64 = 6 << 20;
/// Tokens of a tile, when many rows meet a matrix too small to fill the device with large tiles.
const SMALL_MATRIX_TOKENS: u32 = 8;

/// A product but for its kernel.
struct Job<'a> {
    matrix: &'a Matrix,
    routing: Option<&'a Routing>,
    epilogue: Epilogue,
    output: &'a Tensor,
}

impl Recorder<'_> {
    pub fn product(&mut self, matrix: &Matrix, input: &mut Operand, epilogue: Epilogue, output: &Tensor) -> Result<()> {
        let encoding = self.encoding_for(matrix, input, self.bucket.capacity());
        let tiling = match self.bucket {
            Bucket::Few(tokens) => self.few_tiling(matrix, tokens, encoding),
            Bucket::Many => self.many_tiling(matrix, false),
        };
        self.multiply(Job { matrix, routing: None, epilogue, output }, input, tiling)
    }

    /// A product with a small matrix, in f32 at any precision: a router's choice can hang on the last digits.
    pub fn router_product(&mut self, matrix: &Matrix, input: &mut Operand, output: &Tensor) -> Result<()> {
        let tiling = self.few_tiling(matrix, self.bucket.capacity().min(SMALL_MATRIX_TOKENS), Encoding::Floats);
        self.multiply(Job { matrix, routing: None, epilogue: Epilogue::Store, output }, input, tiling)
    }

    /// Each choice meets its expert. `output` has a row for each choice; `input` has one too, or one for each row.
    pub fn expert_product(
        &mut self,
        matrix: &Matrix,
        routing: &Routing,
        input: &mut Operand,
        epilogue: Epilogue,
        output: &Tensor,
    ) -> Result<()> {
        let tiling = match self.bucket {
            Bucket::Few(rows) => self.few_tiling(matrix, 1, self.encoding_for(matrix, input, rows * routing.chosen)),
            Bucket::Many => self.many_tiling(matrix, true),
        };
        self.multiply(Job { matrix, routing: Some(routing), epilogue, output }, input, tiling)
    }

    /// For the few-row kernel, which is to meet the matrix with `rows` rows.
    fn encoding_for(&self, matrix: &Matrix, input: &Operand, rows: u32) -> Encoding {
        let possible = self.precision == Precision::Fast && self.caps.packed_dot && matrix.format.has_integer_codes();
        let worth_it = !input.is_plain()
            || u64::from(rows) * matrix.bytes() >= u64::from(tune("WORTH", BYTES_WORTH_A_DISPATCH as u32));
        if possible && worth_it { Encoding::Bytes } else { Encoding::Floats }
    }

    fn multiply(&mut self, job: Job, input: &mut Operand, tiling: Tiling) -> Result<()> {
        let Job { matrix, routing, epilogue, output } = job;
        let Tiling { encoding, tokens, rows, is_few, .. } = tiling;
        let input_share = output.copies / input.copies();
        let input = self.encoded(input, encoding)?;
        let token_tiles = routing.map(|routing| routing.tile_count());
        for shard in &matrix.shards {
            let variant = matrix
                .specialise(tiling.variant.clone(), shard)
                .switch("BIAS", matrix.bias.is_some())
                .switch("ADD", epilogue == Epilogue::Add)
                .switch("SWIGLU", epilogue == Epilogue::SwiGlu)
                .switch("RELU_SQUARED", epilogue == Epilogue::ReluSquared)
                .switch("EXPERTS", routing.is_some())
                .switch("SORTED", routing.is_some() && !is_few)
                .int("INPUT_SHARE", input_share)
                .int("TILE_TOKENS", tokens)
                .int("OUTPUT_STRIDE", output.stride());
            let row_tiles = shard.rows.div_ceil(rows);
            let grid = move |extent: &Extent| {
                let token_tiles = token_tiles.map_or(extent.rows.div_ceil(tokens), |count| count.for_rows(extent.rows));
                let [x, y, _] = folded(row_tiles);
                // Large tiles of the same weights are neighbours in the grid, so that they find those in the cache.
                if is_few { [x, y, token_tiles] } else { [token_tiles, row_tiles, 1] }
            };
            let mut dispatch = shard.bind(input.bind(Dispatch::new(variant, grid)));
            let mut bytes = u64::from(shard.rows) * matrix.format.row_bytes(matrix.columns);
            if let Some(routing) = routing {
                dispatch = routing.bind(dispatch);
                // On average, if the choices spread evenly.
                let read = (self.bucket.capacity() * routing.chosen).min(matrix.experts);
                bytes = bytes * u64::from(read * shard.experts) / u64::from(matrix.experts);
            }
            let dispatch = dispatch.bind("bias", &matrix.bias).bind("output", &output.buffer);
            let stack = routing.map_or(String::new(), |_| format!("{}x", shard.experts));
            self.push(dispatch.reading(&format!("{stack}{}x{}", shard.rows, matrix.columns), bytes));
        }
        Ok(())
    }
<<<<<<< HEAD
=======

    fn encoding_for(&self, matrix: &Matrix, input: &Operand) -> Encoding {
        let worth_it = |tokens: u32| {
            !input.is_plain()
                || u64::from(tokens) * matrix.bytes() >= u64::from(tune("WORTH", BYTES_WORTH_A_DISPATCH as u32))
        };
        match self.bucket {
            _ if self.precision == Precision::Exact => Encoding::Floats,
            Bucket::Few(tokens) if self.caps.packed_dot && matrix.format.has_integer_codes() && worth_it(tokens) => {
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
        let variant =
            variant.switch("BYTES", encoding == Encoding::Bytes).int("BUNDLE", tune("BUNDLE", 1)).int("TOKENS", tokens).int("TILE_ROWS", tile_rows);
        let grid = folded(shard.rows.div_ceil(tile_rows));
        Dispatch::new(variant, move |_| grid)
    }

    fn cooperative(&self, matrix: &Matrix, shard: &Shard, cooperative: Cooperative) -> Dispatch<Extent> {
        let Cooperative { side, subgroup_threads, .. } = cooperative;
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
>>>>>>> weights2
}
