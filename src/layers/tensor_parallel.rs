//! Tensor parallelism, as in Megatron-LM (Shoeybi et al., 2019): each of a group's ranks has a shard of every layer.
//!
//! The residual stream is replicated. A sublayer's first projection is sharded by its outputs: heads, MLP channels or
//! experts. Its last is sharded by the same inputs and so makes a partial sum, which one all-reduce completes. A layer
//! declares its whole weights, and asks the builder's [`Rank`] which of them are this device's.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{ModelBuilder, Pass};
use crate::Result;
use crate::kernels::{
    self, BLOCK, EmbeddedToken, Epilogue, Heads, MatmulInput, SUPER_BLOCK, Sampler, TableShard, Tensor,
};
use crate::weights::{MatrixId, MatrixSpec, Slice};

/// A device's place in a tensor-parallel group. By default it is alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub index: u32,
    pub count: u32,
}

impl Default for Rank {
    fn default() -> Self {
        Self { index: 0, count: 1 }
    }
}

/// What a rank's output is to that of its sublayer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Summand {
    /// It is the whole output.
    Whole,
    /// It is a partial sum, which also has the bias and the residual.
    First,
    Later,
    /// It repeats an earlier rank's, because the sublayer has fewer parts than there are ranks.
    Duplicate,
}

impl Rank {
    pub fn is_first(self) -> bool {
        self.index == 0
    }

    pub fn is_alone(self) -> bool {
        self.count == 1
    }

    /// Returns the rank's part in a sum that every rank adds something to.
    pub(super) fn summand(self) -> Summand {
        match self {
            Self { count: 1, .. } => Summand::Whole,
            Self { index: 0, .. } => Summand::First,
            _ => Summand::Later,
        }
    }

    /// Deals out so many `units` as evenly as they go. If there are too few, neighbouring ranks get the same one.
    pub(super) fn range(self, units: u32) -> (Range<u32>, Summand) {
        let start_of = |index: u32| (u64::from(index) * u64::from(units) / u64::from(self.count)) as u32;
        let start = start_of(self.index);
        let is_duplicate = self.index > 0 && start_of(self.index - 1) == start;
        (start..start_of(self.index + 1).max(start + 1), if is_duplicate { Summand::Duplicate } else { self.summand() })
    }

    /// Does the same, and returns a slice.
    pub(super) fn slice(self, units: u32) -> (Slice, Summand) {
        let (range, summand) = self.range(units);
        (Slice::of(range, units), summand)
    }

    /// Deals out `channels` in blocks. Those are as large as an even share allows, so that they are whole blocks of the
    /// weights' format too.
    pub(super) fn blocks(self, channels: u32) -> (Range<u32>, Summand) {
        let is_even = |size: &u32| channels.is_multiple_of(size * self.count) || channels / size >= 8 * self.count;
        let size = [SUPER_BLOCK, SUPER_BLOCK / 2].into_iter().find(is_even).unwrap_or(BLOCK);
        let (blocks, summand) = self.range(channels.div_ceil(size));
        (blocks.start * size..channels.min(blocks.end.saturating_mul(size)), summand)
    }

    /// Returns the rank's query heads and its KV heads. Ranks that have the same KV head share out its query heads.
    pub(super) fn heads(self, heads: Heads) -> (Slice, Slice, Summand) {
        let (group, (kv, summand)) = (heads.query / heads.kv, self.range(heads.kv));
        if heads.kv >= self.count {
            let kv = Slice::of(kv, heads.kv);
            return (kv.times(group), kv, summand);
        }
        let [first, end] = [kv.start, kv.end].map(|head| (head * self.count).div_ceil(heads.kv));
        let (within, summand) = Self { index: self.index - first, count: end - first }.range(group);
        let queries = Slice::of(kv.start * group + within.start..kv.start * group + within.end, heads.query);
        (queries, Slice::of(kv, heads.kv), if summand == Summand::Duplicate { summand } else { self.summand() })
    }
}

impl Summand {
    /// Whether the rank adds what the sum must have only once.
    pub(super) fn is_first(self) -> bool {
        matches!(self, Self::Whole | Self::First)
    }

    /// Returns how the rank writes to a tensor that the whole sum is to be stored in or added to.
    pub(super) fn epilogue(self, of_sum: Epilogue) -> Epilogue {
        if self.is_first() { of_sum } else { Epilogue::Store }
    }

    /// Completes the sum in `tensor`, on every rank.
    pub(super) fn record_all_reduce(self, pass: &mut Pass, tensor: &Tensor) {
        if self != Self::Whole {
            kernels::all_reduce(&mut pass.recorder, tensor, self == Self::Duplicate);
        }
    }
}

/// A sublayer's last projection, which reads the rank's own channels and ends in an all-reduce.
#[derive(Clone, Copy)]
pub(super) struct RowParallelLinear {
    matrix: MatrixId,
    summand: Summand,
}

impl RowParallelLinear {
    pub fn declare(builder: &mut ModelBuilder, spec: MatrixSpec, inputs: Slice, summand: Summand) -> Self {
        let matrix = builder.weights.matrix(spec.sharded_by_columns(inputs).adding_bias(summand.is_first()));
        Self { matrix, summand }
    }

    pub fn matrix(self) -> MatrixId {
        self.matrix
    }

    /// Stores the result in `output`, or adds it.
    pub fn record(self, pass: &mut Pass, input: &mut MatmulInput, epilogue: Epilogue, output: &Tensor) -> Result<()> {
        pass.matmul(self.matrix, input, self.summand.epilogue(epilogue), output)?;
        self.summand.record_all_reduce(pass, output);
        Ok(())
    }
}

/// The tokens whose rows a rank has, of an embedding or an LM head.
#[derive(Clone, Copy)]
pub struct VocabShard {
    pub(super) rank: Rank,
    pub(super) vocab_size: u32,
}

impl VocabShard {
    /// Returns the number of the rank's tokens, unless it is alone.
    pub fn own_size(self) -> Option<u32> {
        (!self.rank.is_alone()).then(|| self.rank.blocks(self.vocab_size).0.len() as u32)
    }

    /// Shards a table that has a row for each token.
    pub(super) fn shard(self, table: MatrixSpec) -> MatrixSpec {
        table.sharded_by_rows(Slice::of(self.rank.blocks(self.vocab_size).0, self.vocab_size))
    }

    /// Looks the step's tokens up in such a table.
    pub(super) fn record_look_up(
        self,
        pass: &mut Pass,
        table: MatrixId,
        sampler: &Sampler,
        output: &Tensor,
    ) -> Result<()> {
        let (table, (tokens, summand)) = (&pass.weights[table], self.rank.blocks(self.vocab_size));
        if summand == Summand::Whole {
            return kernels::embedding(&mut pass.recorder, table, EmbeddedToken::Own, sampler, output);
        }
        let shard = TableShard { first_token: tokens.start, is_first_rank: summand.is_first() };
        kernels::sharded_embedding(&mut pass.recorder, table, shard, sampler, output)?;
        summand.record_all_reduce(pass, output);
        Ok(())
    }

    /// Joins the ranks' `own` logits in the first rank's `logits`.
    pub fn record_gather(self, pass: &mut Pass, own: &Tensor, logits: &Tensor) {
        let Rank { index, count } = self.rank;
        let columns: Vec<_> = (0..count).map(|index| Rank { index, count }.blocks(self.vocab_size).0).collect();
        kernels::gather(&mut pass.recorder, own, index as usize, &columns, (index == 0).then_some(logits));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks that the ranks which are not duplicates have each of the units once, and that every rank has some.
    fn assert_dealt_out(units: u32, count: u32, deal: impl Fn(Rank) -> (Slice, Summand)) {
        let numbers = || Vec::from_iter((0..units).map(|unit| unit as f32));
        let mut counted = Vec::new();
        for index in 0..count {
            let (slice, summand) = deal(Rank { index, count });
            assert!(slice.count() > 0 && summand.is_first() == (index == 0), "{units} units, rank {index} of {count}");
            if summand != Summand::Duplicate {
                counted.extend(slice.pick(numbers()));
            }
        }
        assert_eq!(counted, numbers(), "{count} ranks");
    }

    #[test]
    fn every_unit_counts_once_for_any_number_of_ranks() {
        for count in 1..=9 {
            for units in 1..=20 {
                assert_dealt_out(units, count, |rank| rank.slice(units));
            }
            for channels in [4, 96, 100, 768, 1856, 11_008, 50_257] {
                assert_dealt_out(channels, count, |rank| {
                    let (range, summand) = rank.blocks(channels);
                    (Slice::of(range, channels), summand)
                });
            }
            for (kv, group) in [(1, 1), (1, 7), (2, 2), (3, 4), (8, 4)] {
                assert_dealt_out(kv * group, count, |rank| {
                    let (queries, own_kv, summand) = rank.heads(Heads { query: kv * group, kv, size: 4, window: None });
                    let kv_of_queries = queries.pick((0..kv * group).map(|head| (head / group) as f32).collect());
                    let each = kv_of_queries.len() / own_kv.count() as usize;
                    let own_kv = own_kv.pick((0..kv).map(|head| head as f32).collect());
                    assert!(kv_of_queries.chunks(each).zip(own_kv).all(|(heads, kv)| heads == vec![kv; each]));
                    (queries, summand)
                });
            }
        }
    }
}
