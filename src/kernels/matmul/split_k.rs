//! The partial sums of a split-K matmul, and their reduction.
//!
//! The reduction is so little work that starting its dispatch takes most of its time. So a kernel that is the first to
//! read the result can take it over, with [`Recorder::take_reduction`].

use super::Epilogue;
use crate::Result;
use crate::gpu::{Dispatch, Variant};
use crate::kernels::shapes::Shape;
use crate::kernels::{BLOCK, DynamicDims, Recorder, Scratch, Tensor};

static PARTIAL_SUMS: Scratch = Scratch::new("split-K partial sums");

/// A reduction without an activation. A kernel that takes it over must write all of `output`.
pub(in crate::kernels) struct SplitKReduction {
    sums: Tensor,
    parts: u32,
    part_rows: u32,
    /// Whether the sums are added to what `output` holds, and do not replace it.
    adds: bool,
    pub output: Tensor,
}

impl SplitKReduction {
    /// Completes the dispatch of a kernel that imports `lib/split_k_result`.
    pub fn bind(&self, mut dispatch: Dispatch<DynamicDims>) -> Dispatch<DynamicDims> {
        dispatch.variant = dispatch
            .variant
            .switch("SPLIT_K", true)
            .switch("ADD", self.adds)
            .int("PARTS", self.parts)
            .int("PART_ROWS", self.part_rows)
            .int("RESULT_WIDTH", self.output.width)
            .int("RESULT_VEC4S", self.output.vec4s());
        dispatch.bind("partial_sums", &self.sums.buffer).bind("result", &self.output.buffer)
    }
}

/// Returns a tensor for `parts` partial sums of all rows of the bucket. Its readers ignore the padding, so matmuls of
/// any width can share a buffer, and rounding the size up makes them do so.
pub(super) fn partial_sums(recorder: &mut Recorder, parts: u32, width: u32) -> Result<Tensor> {
    let blocks = parts * recorder.config.bucket.capacity() * width.div_ceil(BLOCK);
    let mut tensor = recorder.tensor_with_rows(&PARTIAL_SUMS, blocks.next_power_of_two() as usize, BLOCK)?;
    tensor.width = width;
    Ok(tensor)
}

/// Adds up `parts` partial sums and applies the epilogue. Each part has all rows of the bucket.
pub(super) fn split_k_reduce(
    recorder: &mut Recorder,
    sums: &Tensor,
    parts: u32,
    epilogue: Epilogue,
    output: &Tensor,
) -> Result<()> {
    const THREADS: u32 = 64;
    let (part_rows, rows_per_token) = (recorder.config.bucket.capacity(), sums.rows_per_token);
    let sum_width = if epilogue.is_gated() { 2 * output.width } else { output.width };
    sums.assert_shape(Shape::rows(parts * part_rows, sum_width).rows_per_token(output.rows_per_token));

    let variant = epilogue
        .specialise(Variant::new("matmul/split_k_reduce"))
        .int("THREADS", THREADS)
        .int("WIDTH", sums.width)
        .int("PARTS", parts)
        .int("ROW_STEP", 1)
        .int("PART_ROWS", part_rows)
        .int("INPUT_STRIDE", sums.stride())
        .int("OUTPUT_STRIDE", output.stride());
    let workgroups = sums.width.div_ceil(2 * THREADS);
    let dispatch = Dispatch::new(variant, move |dims: &DynamicDims| [workgroups, dims.rows * rows_per_token, 1]);
    recorder.push(dispatch.bind("input", &sums.buffer).bind("output", &output.buffer))?;
    if epilogue.is_linear() && rows_per_token == 1 {
        let adds = epilogue == Epilogue::Add;
        recorder.offer_reduction(SplitKReduction {
            sums: sums.clone(),
            parts,
            part_rows,
            adds,
            output: output.clone(),
        });
    }
    Ok(())
}
