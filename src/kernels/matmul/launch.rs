//! Products of a weight matrix and activations.

use crate::Result;
use crate::gpu::{Dispatch, Variant, folded};
use crate::kernels::matmul::tiling::Tiling;
use crate::kernels::moe::routing::Routing;
use crate::kernels::norm::norm_quantize::Encoding;
use crate::kernels::{Bucket, Extent, Matrix, Operand, Recorder, Tensor};

/// What becomes of `y = W·x + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// `output = y`
    Store,
    /// `output += y`
    Add,
    /// `output[i] = silu(y[2i]) · y[2i + 1]`
    SwiGlu,
    /// The same, with `y[2i]` limited to this from above, and `y[2i + 1]` in magnitude.
    ClampedSwiGlu(f32),
    /// `output = max(y, 0)²`
    ReluSquared,
}

impl Epilogue {
    pub fn output_width(self, matrix: &Matrix) -> u32 {
        if self.is_gated() { matrix.rows / 2 } else { matrix.rows }
    }

    /// For a kernel that imports `lib/epilogue`.
    pub(in crate::kernels) fn specialise(self, variant: Variant) -> Variant {
        let limit = if let Self::ClampedSwiGlu(limit) = self { Some(limit) } else { None };
        variant
            .switch("ADD", self == Self::Add)
            .switch("SWIGLU", self.is_gated())
            .switch("CLAMP", limit.is_some())
            .switch("RELU_SQUARED", self == Self::ReluSquared)
            .float("LIMIT", limit.unwrap_or(0.0))
    }

    pub(in crate::kernels) fn is_gated(self) -> bool {
        matches!(self, Self::SwiGlu | Self::ClampedSwiGlu(_))
    }
}

/// Below this size, int8 inputs save less time than the dispatch that makes them takes.
const BYTES_WORTH_A_DISPATCH: u64 = 3 << 20;
/// Tokens of a tile, when many rows meet a matrix too small to fill the device with large tiles.
const SMALL_MATRIX_TOKENS: u32 = 8;

/// Which of a stack's matrices each row of the input meets. `shaders/lib/matmul_tile.wgsl` follows it.
#[derive(Clone, Copy)]
pub(in crate::kernels) enum Placement<'a> {
    Dense,
    Experts(&'a Routing),
    /// The input has a row for each head, and the stack a matrix.
    Heads,
}

/// A product but for its kernel.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct Job<'a> {
    pub matrix: &'a Matrix,
    pub placement: Placement<'a>,
    pub epilogue: Epilogue,
    pub output: &'a Tensor,
}

impl Recorder<'_> {
    pub fn product(&mut self, matrix: &Matrix, input: &mut Operand, epilogue: Epilogue, output: &Tensor) -> Result<()> {
        let tiling = self.dense_tiling(matrix, input);
        self.run(Job { matrix, placement: Placement::Dense, epilogue, output }, input, tiling)
    }

    /// A product with a small matrix, in f32 at any precision: a router's choice can hang on the last digits.
    pub fn router_product(&mut self, matrix: &Matrix, input: &mut Operand, output: &Tensor) -> Result<()> {
        let tiling = self.few_tiling(matrix, self.bucket.capacity().min(SMALL_MATRIX_TOKENS), Encoding::Floats);
        self.run(Job { matrix, placement: Placement::Dense, epilogue: Epilogue::Store, output }, input, tiling)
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
        let tiling = self.expert_tiling(matrix, routing, input);
        self.run(Job { matrix, placement: Placement::Experts(routing), epilogue, output }, input, tiling)
    }

    /// Each head meets its own matrix. `output` has a row for each head, or else the heads side by side.
    pub(in crate::kernels) fn head_product(
        &mut self,
        matrices: &Matrix,
        input: &Tensor,
        output: &Tensor,
    ) -> Result<()> {
        let input = &mut Operand::plain(input);
        let job = Job { matrix: matrices, placement: Placement::Heads, epilogue: Epilogue::Store, output };
        self.run(job, input, self.dense_tiling(matrices, input))
    }

    pub(in crate::kernels) fn dense_tiling(&self, matrix: &Matrix, input: &Operand) -> Tiling {
        match self.bucket {
            Bucket::Few(tokens) => {
                let encoding = self.encoding_for(matrix, input, tokens);
                (self.norming_tiling(matrix, input))
                    .or_else(|| self.batch_tiling(matrix, tokens))
                    .or_else(|| self.several_tiling(matrix, tokens, encoding))
                    .unwrap_or_else(|| self.few_tiling(matrix, tokens, encoding))
            }
            Bucket::Many => self.many_tiling(matrix, false),
        }
    }

    pub(in crate::kernels) fn expert_tiling(&self, matrix: &Matrix, routing: &Routing, input: &Operand) -> Tiling {
        match self.bucket {
            Bucket::Few(rows) => self.few_tiling(matrix, 1, self.encoding_for(matrix, input, rows * routing.chosen)),
            Bucket::Many => self.many_tiling(matrix, true),
        }
    }

    /// For the few-row kernel, which is to meet the matrix with `rows` rows.
    fn encoding_for(&self, matrix: &Matrix, input: &Operand, rows: u32) -> Encoding {
        let possible = self.may_use_bytes() && matrix.format.has_integer_codes();
        let worth_it = !input.is_plain()
            || self.has_encoded(input, Encoding::Bytes)
            || u64::from(rows) * matrix.bytes() >= BYTES_WORTH_A_DISPATCH;
        if possible && worth_it { Encoding::Bytes } else { Encoding::Floats }
    }

    fn run(&mut self, job: Job, input: &mut Operand, tiling: Tiling) -> Result<()> {
        match self.update_of(job.matrix) {
            Some(update) => self.adapted(job, update, input, tiling),
            None => self.multiply(job, input, tiling),
        }
    }

    pub(in crate::kernels) fn multiply(&mut self, job: Job, input: &mut Operand, tiling: Tiling) -> Result<()> {
        // A product that is made aside has others to fill the device with.
        if tiling.splits == 1 || job.output.is_aside {
            return self.multiply_shards(job, input, Tiling { splits: 1, ..tiling });
        }
        let Tiling { splits, tokens, .. } = tiling;
        let parts = &self.workspace.sized_tensor("parts of sums", 0, (splits * tokens) as usize, job.matrix.rows)?;
        self.multiply_shards(Job { epilogue: Epilogue::Store, output: parts, ..job }, input, tiling)?;
        self.finish(parts, splits, job.epilogue, job.output);
        Ok(())
    }

    /// Applies an epilogue to sums that are in a tensor. That has `parts` of them, each with all rows of the bucket.
    pub(in crate::kernels) fn finish(&mut self, sums: &Tensor, parts: u32, epilogue: Epilogue, output: &Tensor) {
        const THREADS: u32 = 64;
        let variant = (epilogue.specialise(Variant::new("matmul/split_k_reduce")))
            .int("THREADS", THREADS)
            .int("WIDTH", sums.width)
            .int("PARTS", parts)
            .int("PART_ROWS", self.bucket.capacity())
            .int("INPUT_STRIDE", sums.stride())
            .int("OUTPUT_STRIDE", output.stride());
        let (groups, copies) = (sums.width.div_ceil(2 * THREADS), sums.copies);
        let dispatch = Dispatch::new(variant, move |extent: &Extent| [groups, extent.rows * copies, 1]);
        self.push(dispatch.bind("input", &sums.buffer).bind("output", &output.buffer));
    }

    fn multiply_shards(&mut self, job: Job, input: &mut Operand, tiling: Tiling) -> Result<()> {
        let Job { matrix, placement, epilogue, output } = job;
        let routing = if let Placement::Experts(routing) = placement { Some(routing) } else { None };
        // Heads, or choices that lie side by side in a row of the output as heads do.
        let heads = match placement {
            Placement::Dense => 1,
            Placement::Experts(routing) => routing.chosen / output.copies,
            Placement::Heads => matrix.experts,
        };
        let Tiling { encoding, tokens, rows, splits, is_few, .. } = tiling;
        let input_share = routing.map_or(1, |routing| routing.chosen / input.copies());
        let input = self.encoded(input, encoding)?;
        let token_tiles = routing.map(|routing| routing.tile_count());
        for shard in &matrix.shards {
            let variant = (epilogue.specialise(matrix.specialise(tiling.variant.clone(), shard)))
                .switch("BIAS", matrix.bias.is_some())
                .switch("EXPERTS", routing.is_some())
                .switch("SORTED", routing.is_some() && !is_few)
                .int("INPUT_SHARE", input_share)
                .int("TILE_TOKENS", tokens)
                .switch("BY_HEAD", matches!(placement, Placement::Heads))
                .int("HEADS", heads)
                .int("OUTPUT_HEAD_STRIDE", if output.copies > 1 { output.stride() } else { matrix.rows })
                .int("OUTPUT_STRIDE", output.stride() * if routing.is_some() { 1 } else { output.copies });
            let row_tiles = shard.rows.div_ceil(rows);
            let grid = move |extent: &Extent| {
                let token_tiles =
                    token_tiles.map_or(heads * extent.rows.div_ceil(tokens), |count| count.for_rows(extent.rows));
                let [x, y, _] = folded(row_tiles);
                // Large tiles of the same weights are neighbours in the grid, so that they find those in the cache.
                if is_few { [x, y, token_tiles * splits] } else { [token_tiles, row_tiles, 1] }
            };
            let mut dispatch = shard.bind(input.bind(Dispatch::new(variant, grid)));
            let mut bytes = u64::from(shard.experts * shard.rows) * matrix.format.row_bytes(matrix.columns);
            if let Some(routing) = routing {
                dispatch = routing.bind(dispatch);
                // On average, if the choices spread evenly.
                let read = (self.bucket.capacity() * routing.chosen).min(matrix.experts);
                bytes = bytes * u64::from(read) / u64::from(matrix.experts);
            }
            let dispatch = dispatch.bind("bias", &matrix.bias).bind("output", &output.buffer);
            let stack = if matrix.experts > 1 { format!("{}x", shard.experts) } else { String::new() };
            self.push(dispatch.reading(&format!("{stack}{}x{}", shard.rows, matrix.columns), bytes));
        }
        Ok(())
    }
}
