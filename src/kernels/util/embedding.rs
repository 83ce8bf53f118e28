//! The embedding look-up.

use crate::gpu::{Buffer, Variant};
use crate::kernels::{Matrix, Recorder, Tensor};

impl Recorder<'_> {
    /// `output[row] = table[token]`. `recent` is the sampler's, for tokens that were drawn on the GPU.
    pub fn embed(&mut self, table: &Matrix, recent: &Buffer, output: &Tensor) {
        self.look_up(Variant::new("util/embedding"), table, recent, output);
    }

    /// The same for the token at the next position. That of a span's last row has to be in `recent`.
    pub fn embed_next(&mut self, table: &Matrix, recent: &Buffer, output: &Tensor) {
        self.look_up(Variant::new("util/embedding").switch("NEXT", true), table, recent, output);
    }

    fn look_up(&mut self, variant: Variant, table: &Matrix, recent: &Buffer, output: &Tensor) {
        for shard in &table.shards {
            let variant = table.specialise(variant.clone(), shard).int("WIDTH", table.columns);
            let dispatch = shard.bind(Self::per_item(variant, table.row_packs()));
            self.push(dispatch.bind("recent", recent).bind("output", &output.buffer));
        }
    }
}
