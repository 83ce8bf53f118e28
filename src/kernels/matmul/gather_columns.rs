//! Reorders the input of a matmul whose matrix has its columns in another order, or has more of them.

use super::{Encoding, MatmulInput};
use crate::Result;
use crate::gpu::Variant;
use crate::kernels::grid::per_item;
use crate::kernels::shapes::assert_holds;
use crate::kernels::{Matrix, Recorder, Scratch};

static GATHERED: Scratch = Scratch::new("reordered matmul input");

/// Returns an input with the matrix's columns, unless `input` has those already.
pub(super) fn gather_columns(
    recorder: &mut Recorder,
    input: &mut MatmulInput,
    matrix: &Matrix,
) -> Result<Option<MatmulInput>> {
    let Some(order) = &matrix.column_order else { return Ok(None) };
    let width = matrix.columns;
    assert_eq!(input.tensor.rows_per_token, 1, "only a dense matrix is reordered");
    assert_holds(order, width, "a matrix's order of columns");
    let (source, gathered) = (input.encode(recorder, Encoding::F32)?, recorder.tensor(&GATHERED, width)?);
    let variant = Variant::new("matmul/gather_columns")
        .int("WIDTH", width)
        .int("INPUT_STRIDE", input.tensor.stride())
        .int("OUTPUT_STRIDE", gathered.stride());
    let dispatch = per_item(variant, width).bind("order", order).bind("input", &source.values);
    recorder.push(dispatch.bind("output", &gathered.buffer))?;
    Ok(Some(MatmulInput::plain(&gathered)))
}
