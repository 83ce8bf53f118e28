//! The embedding look-up.

use super::{Matrix, Recorder, Tensor};
use crate::gpu::{Buffer, Variant};

impl Recorder<'_> {
    /// `output[row] = table[token]`. `last_tokens` is `[seats]`, for rows whose token was drawn on the GPU.
    pub fn embed(&mut self, table: &Matrix, last_tokens: &Buffer, output: &Tensor) {
        for shard in &table.shards {
            let variant = table.specialise(Variant::new("embed"), shard).int("WIDTH", table.columns);
            let dispatch = shard.bind(Self::per_item(variant, table.row_packs()));
            self.push(dispatch.bind("last_tokens", last_tokens).bind("output", &output.buffer));
        }
    }
}
