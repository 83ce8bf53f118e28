//! Measures a matmul's inputs, for calibration.

use super::launch::{Batching, Matmul};
use super::{Encoding, MatmulInput};
use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::{BLOCK, DynamicDims, Recorder};

/// The sum of the squares of all that a matrix has been multiplied by, for each column of each expert.
#[derive(Clone, Debug)]
pub struct InputSquares {
    experts: u32,
    columns: u32,
    /// `[experts, padded columns]`, in f32.
    sums: Buffer,
    /// `[experts]`: the number of rows in each expert's sums, in u32.
    counts: Buffer,
}

#[cfg(not(target_arch = "wasm32"))]
impl InputSquares {
    pub fn new(gpu: &crate::Gpu, experts: u32, columns: u32) -> Result<Self> {
        let buffer = |width: u32| gpu.buffer("the calibration's sums", 4 * u64::from(experts) * u64::from(width));
        Ok(Self { experts, columns, sums: buffer(columns.next_multiple_of(BLOCK))?, counts: buffer(1)? })
    }

    /// Returns the sums, `[experts, columns]`, and the number of rows in each expert's.
    pub async fn read(&self, gpu: &crate::Gpu) -> Result<(Vec<f32>, Vec<u32>)> {
        let (experts, stride) = (self.experts as usize, self.columns.next_multiple_of(BLOCK) as usize);
        let padded: Vec<f32> = gpu.read(&self.sums, experts * stride).await?;
        let sums = padded.chunks(stride).flat_map(|expert| &expert[..self.columns as usize]).copied().collect();
        Ok((sums, gpu.read(&self.counts, experts).await?))
    }
}

impl InputSquares {
    /// Adds the squares of the input of `op`, whose shapes have been checked. The plan's precision must be exact, so
    /// that every input is there in f32.
    pub(super) fn record(&self, recorder: &mut Recorder, op: Matmul, input: &mut MatmulInput) -> Result<()> {
        const THREADS: u32 = 64;
        assert_eq!((self.experts, self.columns), (op.matrix.experts, op.matrix.columns), "the sums fit the matrix");
        assert!(recorder.config.is_exact(), "inputs are measured in exact precision");
        let routing = match op.batching {
            Batching::Dense => None,
            Batching::Experts(routing) => Some(routing),
            Batching::Heads => unreachable!("the matrices of heads are not quantised"),
        };
        let (top_k, vec4s) = (routing.map_or(1, |routing| routing.top_k), self.columns.next_multiple_of(BLOCK) / 4);
        let variant = Variant::new("matmul/input_squares")
            .switch("EXPERTS", routing.is_some())
            .switch("OUTPUT_ROWS", input.gathers_outputs)
            .int("THREADS", THREADS)
            .int("VEC4S", vec4s)
            .int("EXPERTS_PER_TOKEN", top_k)
            .int("ASSIGNMENTS_PER_INPUT", top_k / input.tensor.rows_per_token);
        let grid = [vec4s.div_ceil(THREADS), self.experts, 1];
        let dispatch = Dispatch::new(variant, move |_: &DynamicDims| grid)
            .bind("input", &input.encode(recorder, Encoding::F32)?.values)
            .bind("assignments", routing.map(|routing| &routing.top_k_ids))
            .bind("sums", &self.sums)
            .bind("counts", &self.counts);
        recorder.push(dispatch)
    }
}
