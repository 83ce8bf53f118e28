//! The views of a stack of experts whose rows are not stored one after the other.

use std::ops::Range;
use std::sync::Arc;

use super::index::Tensor;
use super::view::View;
use crate::error::Result;
use crate::weights::source::{Bytes, Source};

impl Tensor {
    /// Reads floats that are stored as `[experts, columns, rows]` as `[experts, rows, columns]`.
    pub fn transposed(mut self) -> Self {
        self.shape.swap(1, 2);
        Self { view: View::Transposed, ..self }
    }

    /// Joins two stacks of matrices or of biases into one, in which their rows take turns.
    pub fn alternating(even: Self, odd: Self) -> Result<Self> {
        let has_whole_rows = even.shape.len() == 3 || (even.shape.len() == 2 && even.dtype.scalar().is_some());
        if !has_whole_rows || even.shape.contains(&0) {
            return Err(even.refuse_shape("is no stack of experts"));
        }
        if even.shape != odd.shape || even.dtype != odd.dtype {
            let problem = format!("in {} does not go with {:?} in {}", even.dtype, odd.shape, odd.dtype);
            return Err(even.refuse_shape(&problem));
        }
        let mut shape = even.shape.clone();
        shape[1] *= 2;
        Ok(Self { shape, view: View::Alternating(Arc::new(odd)), ..even })
    }

    /// Reads the bytes `range` of a [transposed](Self::transposed) stack. Only the rows in that range are gathered.
    pub(super) async fn read_transposed(&self, source: &dyn Source, range: Range<u64>) -> Result<Bytes> {
        let (height, expert_bytes) = (self.shape[1], self.byte_count() / self.shape[0]);
        let row_bytes = expert_bytes / height;
        let value_bytes = (row_bytes / self.shape[2]) as usize;
        let rows = range.start / row_bytes..range.end.div_ceil(row_bytes);
        let mut bytes = vec![0; ((rows.end - rows.start) * row_bytes) as usize];
        for expert in rows.start / height..rows.end.div_ceil(height) {
            let stored = self.read_stored(source, expert * expert_bytes..(expert + 1) * expert_bytes).await?;
            let own_rows = rows.start.max(expert * height)..rows.end.min((expert + 1) * height);
            for (column, values) in stored.chunks(height as usize * value_bytes).enumerate() {
                for row in own_rows.clone() {
                    let value = &values[(row - expert * height) as usize * value_bytes..][..value_bytes];
                    let place = ((row - rows.start) * row_bytes) as usize + column * value_bytes;
                    bytes[place..][..value_bytes].copy_from_slice(value);
                }
            }
        }
        let skipped = rows.start * row_bytes;
        bytes.truncate((range.end - skipped) as usize);
        bytes.drain(..(range.start - skipped) as usize);
        Ok(Box::new(bytes))
    }
}
