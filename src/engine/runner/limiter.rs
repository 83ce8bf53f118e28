//! Keeps submissions short, because a driver resets a GPU that stays on one for about two seconds.

use web_time::Instant;

use crate::kernels::{Bucket, MAX_ROWS};

/// A submission should take about this long.
const SUBMISSION_SECONDS: f64 = 0.1;
/// Prefill chunks shrink to keep the mean dispatch this short. A dispatch cannot be cut, and the longest take about ten
/// times the mean.
const MEAN_DISPATCH_SECONDS: f64 = 0.03;
/// Steps smaller than a tile of the matmuls take no less time.
const SMALLEST_CHUNK: usize = 64;
/// A submission has this many dispatches while its kind of step has not been timed.
const CAUTIOUS_DISPATCHES: usize = 16;

pub struct SubmissionLimiter {
    /// The mean seconds of a dispatch in the last step of a small batch bucket.
    small_dispatch_seconds: Option<f64>,
    /// The mean seconds of a dispatch in the last step of the large bucket, scaled up to a full chunk.
    large_dispatch_seconds: Option<f64>,
    chunk: usize,
    last_finish: Instant,
}

impl SubmissionLimiter {
    pub fn new() -> Self {
        Self {
            small_dispatch_seconds: None,
            large_dispatch_seconds: None,
            chunk: MAX_ROWS,
            last_finish: Instant::now(),
        }
    }

    /// The most rows of prefill that a step should have.
    pub fn chunk(&self) -> usize {
        self.chunk
    }

    pub fn dispatches_per_submission(&self, bucket: Bucket) -> usize {
        let seconds = if bucket.is_small() { self.small_dispatch_seconds } else { self.large_dispatch_seconds };
        seconds.map_or(CAUTIOUS_DISPATCHES, |seconds| (SUBMISSION_SECONDS / seconds).max(1.0) as usize)
    }

    /// The time since `start`, or since the step before was done if that is later.
    pub fn seconds_since(&self, start: Instant) -> f64 {
        start.max(self.last_finish).elapsed().as_secs_f64()
    }

    /// Notes that a step was seen to be done. A caller that looks late only makes the limiter more careful.
    pub fn finished(&mut self, rows: u32, dispatches: usize, submitted: Instant) {
        self.learn(rows, self.seconds_since(submitted) / dispatches.max(1) as f64);
        self.last_finish = Instant::now();
    }

    fn learn(&mut self, rows: u32, dispatch_seconds: f64) {
        if Bucket::of(rows).is_small() {
            self.small_dispatch_seconds = Some(dispatch_seconds);
            return;
        }
        // The next large step may well be a full one.
        let growth = (self.chunk as f64 / f64::from(rows)).max(1.0);
        self.large_dispatch_seconds = Some(dispatch_seconds * growth);
        if rows as usize >= self.chunk {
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
        let mut limiter = SubmissionLimiter::new();
        let state = |limiter: &SubmissionLimiter| (limiter.chunk(), limiter.dispatches_per_submission(Bucket::Large));
        assert_eq!(state(&limiter), (512, CAUTIOUS_DISPATCHES));
        limiter.learn(512, 0.11);
        assert_eq!(state(&limiter), (128, 1));
        limiter.learn(1, 1e-5);
        assert_eq!(state(&limiter), (128, 1));
        limiter.learn(128, 0.003);
        assert_eq!(state(&limiter), (512, 33));
    }
}
