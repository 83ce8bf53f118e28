//! Gathers or copies rows of one tensor into some columns of another, through a norm if there is one.

use crate::Result;
use crate::gpu::Dispatch;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{DynamicDims, MAX_SPANS, Recorder, RmsNorm, Tensor};

/// Which row of the input goes to which row of the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RowMapping {
    /// Each row goes to the same row.
    #[default]
    Same,
    /// Each row goes to the same row, but a row at position 0 becomes zeros.
    ZeroAtStart,
    /// The last row of each span goes to the row of its sequence slot.
    ToSequenceSlots,
    /// Each row comes from the row of its sequence slot.
    FromSequenceSlots,
    /// The rows that the step lists as its outputs are gathered, one after the other.
    FromOutputs,
}

/// The options of [`copy_rows`]. The default is a plain copy.
#[derive(Clone, Copy, Default)]
pub struct RowCopy<'a> {
    pub norm: Option<RmsNorm<'a>>,
    pub rows: RowMapping,
    /// The column of the output at which the copy starts.
    pub first_column: u32,
}

pub fn copy_rows(recorder: &mut Recorder, input: &Tensor, copy: RowCopy, output: &Tensor) -> Result<()> {
    let (config, RowCopy { norm, rows, first_column }) = (recorder.config, copy);
    let row_count = |by_sequence_slot| if by_sequence_slot { MAX_SPANS as u32 } else { config.bucket.capacity() };
    input.assert_shape(Shape::rows(row_count(rows == RowMapping::FromSequenceSlots), input.width));
    output.assert_shape(
        Shape::rows(row_count(rows == RowMapping::ToSequenceSlots), first_column + input.width).or_wider(),
    );
    output.assert_distinct(input);
    if let Some(norm) = norm {
        assert_holds(norm.weight, input.width, "a norm's weight");
    }

    let variant = config
        .reduction("util/copy_rows", config.threads_for_row(input.vec4s()))
        .switch("NORM", norm.is_some())
        .switch("ZERO_AT_START", rows == RowMapping::ZeroAtStart)
        .switch("TO_SLOTS", rows == RowMapping::ToSequenceSlots)
        .switch("FROM_SLOTS", rows == RowMapping::FromSequenceSlots)
        .switch("FROM_OUTPUTS", rows == RowMapping::FromOutputs)
        .float("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
        .int("WIDTH", input.width)
        .int("FIRST_COLUMN", first_column)
        .int("INPUT_STRIDE", input.stride())
        .int("OUTPUT_STRIDE", output.stride());
    let grid =
        move |dims: &DynamicDims| [if rows == RowMapping::ToSequenceSlots { dims.spans } else { dims.rows }, 1, 1];
    let dispatch = Dispatch::new(variant, grid)
        .bind("norm_weight", norm.map(|norm| norm.weight))
        .bind("input", &input.buffer)
        .bind("output", &output.buffer);
    recorder.push(dispatch)
}
