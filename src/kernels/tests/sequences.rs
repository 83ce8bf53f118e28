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
