//! Keeps submissions short. A driver resets a GPU that stays on one for about two seconds.

use web_time::Instant;

use crate::kernels::{Bucket, MAX_ROWS};

const SUBMISSION_SECONDS: f64 = 0.1;
/// A dispatch cannot be cut, and the longest take about ten times the mean.
const MEAN_DISPATCH_SECONDS: f64 = 0.03;
/// Steps smaller than a tile of the products take no less time.
const SMALLEST_CHUNK: usize = 64;
/// For a kind of step that has not been timed yet.
const CAUTIOUS_DISPATCHES: usize = 16;

pub struct Pacer {
    /// The mean seconds of a dispatch in the last step of a few rows, and in the last of many.
    dispatch_seconds: [Option<f64>; 2],
    chunk: usize,
    last_finish: Instant,
}

impl Pacer {
    pub fn new() -> Self {
        Self { dispatch_seconds: [None; 2], chunk: MAX_ROWS, last_finish: Instant::now() }
    }

    /// The most rows of prompts that a step should have.
    pub fn chunk(&self) -> usize {
        self.chunk
    }

    pub fn dispatches_per_submission(&self, bucket: Bucket) -> usize {
        let seconds = self.dispatch_seconds[usize::from(bucket == Bucket::Many)];
        seconds.map_or(CAUTIOUS_DISPATCHES, |seconds| (SUBMISSION_SECONDS / seconds).max(1.0) as usize)
    }

    /// The time since `start`, or since the step before was done if that is later.
    pub fn seconds_since(&self, start: Instant) -> f64 {
        start.max(self.last_finish).elapsed().as_secs_f64()
    }

    /// Notes that a step was seen to be done. A caller that looks late only makes the pacer more careful.
    pub fn finished(&mut self, rows: u32, dispatches: usize, submitted: Instant) {
        self.learn(rows, self.seconds_since(submitted) / dispatches.max(1) as f64);
        self.last_finish = Instant::now();
    }

    fn learn(&mut self, rows: u32, dispatch_seconds: f64) {
        let many = Bucket::of(rows) == Bucket::Many;
        // The next step of many rows may well be a full one.
        let growth = if many { (self.chunk as f64 / f64::from(rows)).max(1.0) } else { 1.0 };
        self.dispatch_seconds[usize::from(many)] = Some(dispatch_seconds * growth);
        if many && rows as usize >= self.chunk {
            let affordable = f64::from(rows) * MEAN_DISPATCH_SECONDS / dispatch_seconds;
            self.chunk = 1 << (affordable as usize).clamp(SMALLEST_CHUNK, MAX_ROWS).ilog2();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_steps_shrink_submissions_and_chunks_and_quick_ones_restore_them() {
        let mut pacer = Pacer::new();
        let state = |pacer: &Pacer| (pacer.chunk(), pacer.dispatches_per_submission(Bucket::Many));
        assert_eq!(state(&pacer), (512, CAUTIOUS_DISPATCHES));
        pacer.learn(512, 0.11);
        assert_eq!(state(&pacer), (128, 1));
        pacer.learn(1, 1e-5);
        assert_eq!(state(&pacer), (128, 1));
        pacer.learn(128, 0.003);
        assert_eq!(state(&pacer), (512, 33));
    }
}
