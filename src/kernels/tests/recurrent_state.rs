//! A schedule of steps that tries what a kernel with recurrent state must get right.

use super::harness::{add_span, vector};
use crate::gpu::Buffer;
use crate::kernels::{PAGE_TOKENS, Span, Step};
use crate::testing::Random;

const SLOTS: usize = 16;

/// For each span of each step: the slot that it reads, the slot that it writes, and its rows. A span that reads a slot
/// which none has written starts a sequence.
const SCHEDULE: [&[[u32; 3]]; 6] = [
    // A large batch has spans around the length of a chunk, and spans shorter than a convolution.
    &[[0, 1, 31], [2, 3, 32], [4, 5, 33], [6, 7, 1], [8, 9, 2], [10, 11, 65]],
    // A small batch goes on from there. One sequence starts, and two fork from slot 11.
    &[[1, 0, 1], [3, 2, 2], [7, 6, 1], [9, 8, 5], [12, 13, 1], [11, 10, 1], [11, 14, 2]],
    // A large batch goes on from that, and two fork from slot 5.
    &[[0, 1, 2], [6, 7, 1], [13, 12, 34], [10, 11, 9], [5, 4, 3], [5, 15, 20]],
    &[[7, 6, 1]],
    &[[6, 7, 1], [1, 0, 1], [2, 3, 1], [8, 9, 1], [12, 13, 1], [14, 10, 1], [4, 5, 1]],
    &[[7, 6, 2], [0, 1, 1]],
];

/// Returns slots that start as NaN, as if earlier sequences had left that behind.
pub fn stale_slots(values_a_slot: u64) -> Buffer {
    vector(&vec![f32::NAN; SLOTS * values_a_slot as usize])
}

pub struct ScheduledStep {
    pub step: Step,
    /// Each span has the inputs of its sequence from position 0 to the span's end.
    sequences: Vec<Vec<Vec<f32>>>,
}

impl ScheduledStep {
    pub fn inputs(&self) -> Vec<Vec<f32>> {
        self.rows_of(<[_]>::to_vec)
    }

    /// Returns what `twin`, which takes a whole sequence at once, makes for the rows of the step.
    pub fn rows_of<T>(&self, twin: impl Fn(&[Vec<f32>]) -> Vec<T>) -> Vec<T> {
        let spans = self.step.spans.iter().zip(&self.sequences);
        spans.flat_map(|(span, sequence)| twin(sequence).split_off(span.position as usize)).collect()
    }
}

/// Returns the steps, with random inputs. No two spans of a step share a page.
pub fn schedule(random: &mut Random, width: u32) -> Vec<ScheduledStep> {
    let mut held: Vec<Vec<Vec<f32>>> = vec![Vec::new(); SLOTS];
    let stage = |spans: &[[u32; 3]]| {
        let mut stage = ScheduledStep { step: Step::default(), sequences: Vec::new() };
        for &[state_in, state_out, rows] in spans {
            let position = held[state_in as usize].len() as u32;
            let sequence = [held[state_in as usize].clone(), random.rows(rows as usize, width, 1.0)].concat();
            let first_page = stage.step.block_tables.len() as u32;
            let pages: Vec<u32> = (first_page..).take(sequence.len().div_ceil(PAGE_TOKENS)).collect();
            add_span(&mut stage.step, position, &vec![0; rows as usize], &pages);
            let span = stage.step.spans.last_mut().unwrap();
            *span = Span { state_in, state_out, ..*span };
            held[state_out as usize] = sequence.clone();
            stage.sequences.push(sequence);
        }
        stage
    };
    SCHEDULE.into_iter().map(stage).collect()
}

/// Convolves one channel causally, so that the last weight meets `position`. `input` is also asked for positions below
/// 0.
pub fn convolved(taps: &[f32], position: isize, input: impl Fn(isize) -> f64) -> f64 {
    taps.iter().rev().zip(0..).map(|(tap, back)| f64::from(*tap) * input(position - back)).sum()
}
