//! How tensor parallelism shards a matrix. The spec goes on describing the whole matrix, as the checkpoint stores it.

use std::borrow::Cow;
use std::ops::Range;

use super::matrix::{HeadSplit, MatrixSpec, Part};
use super::slice::Slice;

/// The part of a matrix that one rank multiplies by. The default is all of it.
#[derive(Clone, Debug, Default)]
pub struct Sharding {
    experts: Option<Range<u32>>,
    /// The rows count as if the matrix's parts lay one below the other.
    rows: Option<Slice>,
    columns: Option<Slice>,
    /// Whether another rank adds the bias.
    pub(super) omits_bias: bool,
}

impl MatrixSpec {
    /// Keeps only these experts, whole. They keep their numbers.
    pub fn sharded_by_experts(mut self, experts: Range<u32>) -> Self {
        self.sharding.experts = Some(experts);
        self
    }

    /// Keeps only these rows of a dense matrix, which then makes those of its outputs.
    pub fn sharded_by_rows(mut self, rows: Slice) -> Self {
        self.sharding.rows = Some(rows).filter(|rows| !rows.is_all());
        self
    }

    /// Keeps only these columns of a dense matrix, which then takes those of its inputs and makes a partial sum.
    pub fn sharded_by_columns(mut self, columns: Slice) -> Self {
        self.sharding.columns = Some(columns).filter(|columns| !columns.is_all());
        self
    }

    /// Says whether this rank adds the bias. Of those that make partial sums, only one may.
    pub fn adding_bias(mut self, adds_bias: bool) -> Self {
        self.sharding.omits_bias = !adds_bias;
        self
    }

    pub(in crate::weights) fn own_experts(&self) -> Range<u32> {
        self.sharding.experts.clone().unwrap_or(0..self.experts)
    }

    /// Returns the rank's rows of the whole matrix, counted as if its parts lay one below the other.
    pub(in crate::weights) fn own_rows(&self) -> Slice {
        self.sharding.rows.clone().unwrap_or_else(|| Slice::all(self.rows()))
    }

    /// Returns the columns of the whole matrix that the rank's input has.
    pub(in crate::weights) fn own_columns(&self) -> Slice {
        self.sharding.columns.clone().unwrap_or_else(|| Slice::all(self.columns))
    }

    /// Describes the matrix that the rank's rows make, with so many `columns`.
    pub(in crate::weights) fn shard(&self, columns: u32) -> Cow<'_, Self> {
        if self.sharding.rows.is_none() && columns == self.columns {
            return Cow::Borrowed(self);
        }
        assert_eq!(self.experts, 1, "experts are dealt out whole");
        let (own_rows, mut parts, mut first_row) = (self.own_rows(), Vec::new(), 0);
        for Part { module, rows } in self.expert_parts(0) {
            let height = rows.end - rows.start;
            let within = |row: u32| rows.start + u64::from(row).saturating_sub(first_row).min(height);
            let runs = own_rows.runs().iter().map(|run| within(run.start)..within(run.end));
            parts.extend(runs.filter(|rows| !rows.is_empty()).map(|rows| Part { module: *module, rows }));
            first_row += height;
        }
        let own_heads = |split: HeadSplit| own_rows.count() / (split.key_rows + split.value_rows);
        Cow::Owned(Self {
            parts,
            columns,
            head_split: self.head_split.map(|split| HeadSplit { heads: own_heads(split), ..split }),
            sharding: Sharding { rows: None, columns: None, ..self.sharding.clone() },
            ..self.clone()
        })
    }
}
