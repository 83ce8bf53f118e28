//! The part of a tensor that one rank of tensor parallelism holds.

use std::ops::Range;

/// Some of the indices of one axis, in rising order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    whole: u32,
    /// No run is empty, and none touches the next.
    runs: Vec<Range<u32>>,
}

impl Slice {
    pub fn all(whole: u32) -> Self {
        Self::of(0..whole, whole)
    }

    pub fn of(run: Range<u32>, whole: u32) -> Self {
        Self::merged([run], whole)
    }

    fn merged(runs: impl IntoIterator<Item = Range<u32>>, whole: u32) -> Self {
        let mut merged: Vec<Range<u32>> = Vec::new();
        for run in runs.into_iter().map(|run| run.start..run.end.min(whole)).filter(|run| !run.is_empty()) {
            match merged.last_mut() {
                Some(last) if run.start <= last.end => last.end = run.end,
                _ => merged.push(run),
            }
        }
        Self { whole, runs: merged }
    }

    /// Joins the slices of axes that follow each other.
    pub fn concat<'a>(slices: impl IntoIterator<Item = &'a Self>) -> Self {
        let (mut runs, mut whole) = (Vec::new(), 0);
        for slice in slices {
            runs.extend(slice.runs.iter().map(|run| whole + run.start..whole + run.end));
            whole += slice.whole;
        }
        Self::merged(runs, whole)
    }

    /// Makes `width` indices of each one, as the channels of heads.
    pub fn times(&self, width: u32) -> Self {
        Self::merged(self.runs.iter().map(|run| run.start * width..run.end * width), self.whole * width)
    }

    /// Joins `count` copies of the slice.
    pub fn repeated(&self, count: u32) -> Self {
        Self::concat(std::iter::repeat_n(self, count as usize))
    }

    /// Widens the runs to whole blocks of `size` indices. The last block of the axis may be short.
    pub(in crate::weights) fn aligned(&self, size: u32) -> Self {
        Self::merged(self.runs.iter().map(|run| run.start / size * size..run.end.next_multiple_of(size)), self.whole)
    }

    /// Returns the length of the whole axis.
    pub fn whole(&self) -> u32 {
        self.whole
    }

    pub fn count(&self) -> u32 {
        self.runs.iter().map(|run| run.end - run.start).sum()
    }

    pub fn is_all(&self) -> bool {
        self.count() == self.whole
    }

    pub(in crate::weights) fn runs(&self) -> &[Range<u32>] {
        &self.runs
    }

    pub fn indices(&self) -> impl Iterator<Item = u32> {
        self.runs.iter().cloned().flatten()
    }

    /// Returns how many of the slice's indices come before `index`, if that is one of them.
    pub(in crate::weights) fn position(&self, index: u32) -> Option<u32> {
        let before = self.runs.iter().map(|run| index.clamp(run.start, run.end) - run.start).sum();
        self.runs.iter().any(|run| run.contains(&index)).then_some(before)
    }

    /// Takes the slice of a tensor's first axis from its flat `values`.
    pub fn pick(&self, values: Vec<f32>) -> Vec<f32> {
        let width = values.len() / self.whole as usize;
        self.runs
            .iter()
            .flat_map(|run| &values[run.start as usize * width..run.end as usize * width])
            .copied()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heads_of_fused_projections_are_found_among_their_rows() {
        let heads = Slice::of(1..2, 3);
        let rows = Slice::concat([&heads.times(2), &Slice::all(1), &heads.repeated(2)]);
        assert_eq!(Vec::from_iter(rows.indices()), [2, 3, 6, 8, 11]);
        assert_eq!([1, 3, 8, 12].map(|row| rows.position(row)), [None, Some(1), Some(3), None]);
        assert_eq!(rows.aligned(2).runs(), [2..4, 6..12]);
        assert!(rows.aligned(5).is_all() && !rows.is_all());
        assert_eq!(heads.pick(vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0]), [2.0, 3.0]);
    }
}
