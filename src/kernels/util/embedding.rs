//! The embedding look-up.

use crate::gpu::Variant;
use crate::kernels::grid::per_item;
use crate::kernels::shapes::Shape;
use crate::kernels::{Matrix, Recorder, Sampler, Tensor};
use crate::{Error, Result};

/// Which token a row gets the embedding of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EmbeddedToken {
    Own,
    /// A draft head reads the token at the next position. The sampler must have the one after a span's last row.
    Next,
}

/// Computes `output[row] = table[token]`. Tokens that the host has not seen yet come from the sampler.
pub fn embedding(
    recorder: &mut Recorder,
    table: &Matrix,
    token: EmbeddedToken,
    sampler: &Sampler,
    output: &Tensor,
) -> Result<()> {
    assert_eq!(table.experts, 1, "an embedding is one matrix");
    if table.column_order.is_some() {
        return Err(Error::Checkpoint("the embedding is in activation order, which is not supported".into()));
    }
    output.assert_shape(Shape::tokens(recorder.config.bucket, table.columns));
    for shard in &table.shards {
        let variant = table
            .specialise(Variant::new("util/embedding"), shard)
            .switch("NEXT", token == EmbeddedToken::Next)
            .int("WIDTH", table.columns);
        let dispatch = shard.bind(per_item(variant, table.row_packs()));
        recorder.push(dispatch.bind("recent_tokens", &sampler.recent_tokens).bind("output", &output.buffer))?;
    }
    Ok(())
}
