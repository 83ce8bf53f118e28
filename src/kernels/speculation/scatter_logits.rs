//! Maps a draft's logits to the target's vocabulary (EAGLE's `d2t`).

use crate::Result;
use crate::gpu::{Buffer, Variant};
use crate::kernels::grid::{Axis, per_item};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{Recorder, Tensor};

/// Gives each of the target's tokens the logit in the column of `draft_logits` that `columns` names. A token whose
/// column is −1 is never sampled.
pub fn scatter_logits(recorder: &mut Recorder, draft_logits: &Tensor, columns: &Buffer, logits: &Tensor) -> Result<()> {
    for tensor in [draft_logits, logits] {
        tensor.assert_shape(Shape::outputs(recorder.config.bucket, tensor.width));
    }
    assert_holds(columns, logits.width, "the map of a draft's vocabulary");

    let variant = Variant::new("speculation/scatter_logits")
        .int("VOCABULARY", logits.width)
        .int("INPUT_STRIDE", draft_logits.stride())
        .int("OUTPUT_STRIDE", logits.stride());
    let dispatch = per_item(variant, logits.width)
        .bind("sources", columns)
        .bind("input", &draft_logits.buffer)
        .bind("output", &logits.buffer);
    recorder.push_foldable(dispatch, Axis::X)
}
