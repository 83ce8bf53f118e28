//! Copies between tensors of different shapes: some rows of one, into some columns of another.

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::{Bucket, Extent, MAX_SPANS, Recorder, RmsNorm, Tensor};

/// Which row of the input goes to which row of the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SplicedRows {
    #[default]
    Same,
    /// The same, but position 0 becomes zeros.
    BlankStart,
    /// Each span's last row goes to its seat's.
    ToSeats,
    /// Each row comes from its seat's.
    FromSeats,
    /// The rows that the step lists as its outputs, one after the other.
    FromOutputs,
}

#[derive(Clone, Copy, Default)]
pub struct Splice<'a> {
    pub norm: Option<RmsNorm<'a>>,
    pub rows: SplicedRows,
    /// Of the output.
    pub first_column: u32,
}

impl Recorder<'_> {
    /// A tensor with a row for each seat, which lasts from one step to the next.
    pub fn seat_tensor(&mut self, name: &'static str, width: u32) -> Result<Tensor> {
        self.workspace.sized_tensor(name, 0, MAX_SPANS, width)
    }

    pub fn splice(&mut self, input: &Tensor, Splice { norm, rows, first_column }: Splice, output: &Tensor) {
        let (variant, _) = self.reducing("util/copy_rows", self.threads_for_row(input));
        let variant = variant
            .switch("NORM", norm.is_some())
            .switch("BLANK_START", rows == SplicedRows::BlankStart)
            .switch("TO_SEATS", rows == SplicedRows::ToSeats)
            .switch("FROM_SEATS", rows == SplicedRows::FromSeats)
            .switch("FROM_OUTPUTS", rows == SplicedRows::FromOutputs)
            .float("EPSILON", norm.map_or(0.0, |norm| norm.epsilon))
            .int("WIDTH", input.width)
            .int("FIRST_COLUMN", first_column)
            .int("INPUT_STRIDE", input.stride())
            .int("OUTPUT_STRIDE", output.stride());
        let grid = move |extent: &Extent| [if rows == SplicedRows::ToSeats { extent.spans } else { extent.rows }, 1, 1];
        let dispatch = Dispatch::new(variant, grid).bind("gain", norm.map(|norm| norm.gain));
        self.push(dispatch.bind("input", &input.buffer).bind("output", &output.buffer));
    }

    /// Gives each token the logit in the column of `input` that `sources` names, or no chance if that is −1.
    pub fn spread(&mut self, input: &Tensor, sources: &Buffer, logits: &Tensor) {
        let variant = Variant::new("speculation/scatter_logits")
            .int("VOCABULARY", logits.width)
            .int("INPUT_STRIDE", input.stride())
            .int("OUTPUT_STRIDE", logits.stride());
        let dispatch = Self::per_item(variant, logits.width).bind("sources", sources);
        self.push(dispatch.bind("input", &input.buffer).bind("output", &logits.buffer));
    }

    /// Room for a step of few rows, such as a round.
    pub fn few_rows_tensor(&mut self, name: &'static str, width: u32) -> Result<Tensor> {
        self.workspace.sized_tensor(name, 0, Bucket::MOST_FEW as usize, width)
    }
}
