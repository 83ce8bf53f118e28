//! Sequences that are partly cached already, in scattered pages, and the step that goes on with them.

use super::harness::add_span;
use crate::kernels::{Bucket, PAGE_TOKENS, Step};
use crate::testing::Random;

/// Every batch here fits so many pages.
pub const PAGES: usize = 24;

/// A batch says for each sequence how many positions it has cached and how many rows it adds.
pub type Batch = &'static [(usize, usize)];

pub const ONE_LATE_ROW: Batch = &[(300, 1)];
pub const FEW_ROWS: Batch = &[(0, 1), (31, 2), (94, 5), (200, 1)];
pub const MANY_ROWS: Batch = &[(0, 37), (70, 27), (128, 1)];
/// Decode spans and prefill spans take turns, and some of each have contexts long enough to be split.
pub const MIXED_ROWS: Batch = &[(0, 6), (300, 1), (130, 17), (0, 3), (9, 5), (20, 1), (28, 8)];
/// The rows are too many for a small bucket, and none is a prefill.
pub const MANY_DECODES: Batch = &[(260, 1), (0, 4), (31, 1), (30, 4), (64, 1), (7, 2), (0, 1), (95, 3)];

/// A step, and an input for each of its rows.
#[derive(Default)]
pub struct Rows {
    pub step: Step,
    pub inputs: Vec<Vec<f32>>,
}

pub struct Sequences {
    /// This step fills the cache.
    pub earlier: Rows,
    pub added: Rows,
    /// `[sequences, positions, width]`
    whole: Vec<Vec<Vec<f32>>>,
}

impl Sequences {
    /// Inputs are up to `size`, and such that f16 holds them exactly.
    pub fn new(batch: Batch, width: u32, size: f32) -> Self {
        let mut random = Random::new(4);
        let mut free_pages = Random::new(5).shuffled(PAGES);
        let mut sequences = Self { earlier: Rows::default(), added: Rows::default(), whole: Vec::new() };
        for &(cached, added) in batch {
            let mut whole = random.rows(cached + added, width, size);
            whole.iter_mut().flatten().for_each(|value| *value = half::f16::from_f32(*value).to_f32());
            let pages: Vec<u32> = free_pages.drain(..whole.len().div_ceil(PAGE_TOKENS)).collect();
            for (rows, positions) in [(&mut sequences.earlier, 0..cached), (&mut sequences.added, cached..whole.len())]
            {
                add_span(&mut rows.step, positions.start as u32, &vec![0; positions.len()], &pages);
                rows.inputs.extend_from_slice(&whole[positions]);
            }
            sequences.whole.push(whole);
        }
        sequences
    }

    /// Rounds the inputs to what a cache in 8 bits holds exactly, if its heads have `size` channels.
    pub fn round_to_q8(&mut self, size: u32) {
        let rows = self.whole.iter_mut().chain([&mut self.earlier.inputs, &mut self.added.inputs]).flatten();
        for block in rows.flat_map(|row| row.chunks_mut(size as usize)).flat_map(|head| head.chunks_mut(32)) {
            let scale = block.iter().fold(0.0, |absmax, value| value.abs().max(absmax)) / 127.0;
            block.iter_mut().for_each(|value| *value = (*value / scale).round() * scale);
        }
    }

    pub fn bucket(&self) -> Bucket {
        Bucket::of(self.added.inputs.len() as u32)
    }

    /// Returns what `each` makes of the input at every position, by sequence.
    pub fn map<T>(&self, each: impl Fn(&[f32], u32) -> T) -> Vec<Vec<T>> {
        self.whole.iter().map(|inputs| inputs.iter().zip(0..).map(|(input, at)| each(input, at)).collect()).collect()
    }

    /// Returns for each added row the part of a [`map`](Self::map) that it sees, which ends with its own position.
    pub fn seen<'a, T>(&'a self, mapped: &'a [Vec<T>]) -> impl Iterator<Item = &'a [T]> {
        self.added.step.rows.iter().map(|row| &mapped[row.span as usize][..=row.position as usize])
    }
}

/// Returns the cache slots of some positions of a row's sequence.
pub fn places(step: &Step, row: usize, positions: &[usize]) -> Vec<u32> {
    let pages = &step.block_tables[step.rows[row].block_table as usize..];
    positions.iter().map(|at| pages[at / PAGE_TOKENS] * PAGE_TOKENS as u32 + (at % PAGE_TOKENS) as u32).collect()
}
