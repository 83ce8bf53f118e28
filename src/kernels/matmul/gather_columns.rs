//! Reorders the input of a matmul whose matrix has its columns in another order.

use super::{Encoding, MatmulInput};
use crate::Result;
use crate::gpu::{Buffer, Variant};
use crate::kernels::grid::per_item;
use crate::kernels::shapes::assert_holds;
use crate::kernels::{Recorder, Scratch};

static GATHERED: Scratch = Scratch::new("reordered matmul input");

/// Returns an input whose column `c` is the column `order[c]` of `input`.
pub(super) fn gather_columns(recorder: &mut Recorder, input: &mut MatmulInput, order: &Buffer) -> Result<MatmulInput> {
    let width = input.tensor.width;
    assert_eq!(input.tensor.rows_per_token, 1, "only a dense matrix is reordered");
    assert_holds(order, width, "a matrix's order of columns");
    let (source, gathered) = (input.encode(recorder, Encoding::F32)?, recorder.tensor(&GATHERED, width)?);
    let variant = Variant::new("matmul/gather_columns").int("WIDTH", width).int("STRIDE", gathered.stride());
    let dispatch = per_item(variant, width).bind("order", order).bind("input", &source.values);
    recorder.push(dispatch.bind("output", &gathered.buffer))?;
    Ok(MatmulInput::plain(&gathered))
}
