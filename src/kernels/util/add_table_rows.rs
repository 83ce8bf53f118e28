//! Adds learned position and token type embeddings.

use crate::Result;
use crate::gpu::{Buffer, Variant};
use crate::kernels::grid::per_item;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{Recorder, Tensor};

/// Computes `values[row] += table[i] + table[j]`, where `indices` has the pair `[i, j]` of each row. The table's rows are
/// f32, and as wide as the tensor's.
pub fn add_table_rows(recorder: &mut Recorder, table: &Buffer, indices: &Buffer, values: &Tensor) -> Result<()> {
    let bucket = recorder.config.bucket;
    values.assert_shape(Shape::tokens(bucket, values.width));
    assert_holds(indices, 2 * bucket.capacity(), "the indices of a table's rows");
    let variant = Variant::new("util/add_table_rows").int("WIDTH", values.width).int("STRIDE", values.stride());
    let dispatch = per_item(variant, values.width);
    recorder.push(dispatch.bind("table", table).bind("indices", indices).bind("values", &values.buffer))
}
