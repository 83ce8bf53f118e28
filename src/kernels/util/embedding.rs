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
    look_up(recorder, table, None, token, sampler, output)
}

/// The rows of a table that one rank of tensor parallelism has.
#[derive(Clone, Copy)]
pub struct TableShard {
    pub first_token: u32,
    /// Whether this is the one rank that keeps the embeddings which the host has written.
    pub is_first_rank: bool,
}

/// Does as [`embedding`] for the tokens that `table` has, and writes zeros for all others.
pub fn sharded_embedding(
    recorder: &mut Recorder,
    table: &Matrix,
    shard: TableShard,
    sampler: &Sampler,
    output: &Tensor,
) -> Result<()> {
    look_up(recorder, table, Some(shard), EmbeddedToken::Own, sampler, output)
}

fn look_up(
    recorder: &mut Recorder,
    table: &Matrix,
    of_rank: Option<TableShard>,
    token: EmbeddedToken,
    sampler: &Sampler,
    output: &Tensor,
) -> Result<()> {
    assert_eq!(table.experts, 1, "an embedding is one matrix");
    if table.column_order.is_some() {
        return Err(Error::Checkpoint("the embedding is in activation order, which is not supported".into()));
    }
    output.assert_shape(Shape::tokens(recorder.config.bucket, table.columns));
    for (index, shard) in table.shards.iter().enumerate() {
        let variant = table
            .specialise(Variant::new("util/embedding"), shard)
            .switch("NEXT", token == EmbeddedToken::Next)
            .switch("ZERO_OTHERS", of_rank.is_some() && index == 0)
            .switch("KEEP_GIVEN", of_rank.is_some_and(|it| it.is_first_rank))
            .int("FIRST_TOKEN", of_rank.map_or(0, |it| it.first_token))
            .int("WIDTH", table.columns);
        let dispatch = shard.bind(per_item(variant, table.row_packs()));
        recorder.push(dispatch.bind("recent_tokens", &sampler.recent_tokens).bind("output", &output.buffer))?;
    }
    Ok(())
}
