//! Keeps submissions short, because a driver resets a GPU that stays on one for about two seconds.

use web_time::Instant;

use crate::gpu::Caps;
use crate::kernels::{Bucket, MAX_ROWS, Step};

/// A submission should take about this long.
const SUBMISSION_SECONDS: f64 = 0.1;
/// Prefill chunks shrink to keep the mean dispatch this short. A dispatch cannot be cut, and the longest take about ten
/// times the mean.
const MEAN_DISPATCH_SECONDS: f64 = 0.03;
/// Steps smaller than a tile of the matmuls take no less time.
const SMALLEST_CHUNK: usize = 64;
/// A submission has this many dispatches while its kind of step has not been timed.
const CAUTIOUS_DISPATCHES: usize = 16;
/// In a small model, attention over this many positions takes as long as all else. In a large one it takes more.
const DOUBLING_DEPTH: f64 = 4096.0;
/// On a GPU of at most this size, a first step of a full chunk could outlast the watchdog.
const SMALL_GPU_WORKGROUPS: u32 = 64;

/// What a step's time grows with.
#[derive(Clone, Copy)]
struct Work {
    rows: usize,
    /// The positions that its last row attends to.
    depth: u32,
}

impl Work {
    fn of(step: &Step) -> Self {
        Self { rows: step.rows.len(), depth: step.spans.iter().map(|it| it.position + it.rows).max().unwrap_or(0) }
    }

    fn is_small(self) -> bool {
        Bucket::of(self.rows as u32).is_small()
    }
}

#[derive(Clone, Copy)]
struct Timed {
    work: Work,
    /// The mean seconds of one of the step's dispatches.
    dispatch_seconds: f64,
}

impl Timed {
    /// Predicts the mean dispatch of another step. Less work is not taken to be quicker.
    fn predict(self, work: Work) -> f64 {
        let by_rows = work.rows as f64 / self.work.rows.max(1) as f64;
        let by_depth = (DOUBLING_DEPTH + f64::from(work.depth)) / (DOUBLING_DEPTH + f64::from(self.work.depth));
        self.dispatch_seconds * by_rows.max(1.0) * by_depth.max(1.0)
    }
}

pub struct SubmissionLimiter {
    /// The last step of a small batch bucket that was timed.
    small: Option<Timed>,
    /// The last step of any other bucket that was timed.
    large: Option<Timed>,
    /// The depth of the deepest step so far. The prefix cache lets a new prompt start there.
    deepest: u32,
    chunk: usize,
    last_finish: Instant,
}

impl SubmissionLimiter {
    pub fn new(caps: Caps) -> Self {
        let chunk = if caps.filling_workgroups <= SMALL_GPU_WORKGROUPS { SMALLEST_CHUNK } else { MAX_ROWS };
        Self { small: None, large: None, deepest: 0, chunk, last_finish: Instant::now() }
    }

    /// The most rows of prefill that a step should have.
    pub fn chunk(&self) -> usize {
        self.chunk
    }

    pub fn dispatches_per_submission(&self, step: &Step) -> usize {
        self.limit_for(Work::of(step))
    }

    fn limit_for(&self, work: Work) -> usize {
        let timed = if work.is_small() { self.small } else { self.large };
        timed.map_or(CAUTIOUS_DISPATCHES, |timed| (SUBMISSION_SECONDS / timed.predict(work)).max(1.0) as usize)
    }

    /// The time since `start`, or since the step before was done if that is later.
    pub fn seconds_since(&self, start: Instant) -> f64 {
        start.max(self.last_finish).elapsed().as_secs_f64()
    }

    /// Notes that a step was seen to be done. `started` is from before its first submission, or `None` if shaders were
    /// compiled meanwhile, so that the step's time says nothing of the GPU.
    pub fn finished(&mut self, step: &Step, dispatches: usize, started: Option<Instant>) {
        let work = Work::of(step);
        self.deepest = self.deepest.max(work.depth);
        if let Some(started) = started.filter(|_| dispatches > 0) {
            self.learn(Timed { work, dispatch_seconds: self.seconds_since(started) / dispatches as f64 });
        }
        self.last_finish = Instant::now();
    }

    fn learn(&mut self, mut timed: Timed) {
        let last = if timed.work.is_small() { &mut self.small } else { &mut self.large };
        // If the host looks late, it finds two steps done at once, and the second seems to have taken no time.
        if let Some(last) = last {
            timed.dispatch_seconds = timed.dispatch_seconds.max(last.dispatch_seconds / 4.0);
        }
        *last = Some(timed);
        if timed.work.rows >= self.chunk {
            let at_worst = timed.predict(Work { depth: self.deepest, ..timed.work });
            let affordable = timed.work.rows as f64 * MEAN_DISPATCH_SECONDS / at_worst;
            self.chunk = 1 << (affordable as usize).clamp(SMALLEST_CHUNK, MAX_ROWS).ilog2();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limiter(filling_workgroups: u32) -> SubmissionLimiter {
        SubmissionLimiter::new(Caps { filling_workgroups, ..crate::testing::gpu().caps() })
    }

    fn timed(rows: usize, depth: u32, dispatch_seconds: f64) -> Timed {
        Timed { work: Work { rows, depth }, dispatch_seconds }
    }

    fn state(limiter: &SubmissionLimiter) -> (usize, usize) {
        (limiter.chunk(), limiter.limit_for(Work { rows: limiter.chunk(), depth: 0 }))
    }

    #[test]
    fn slow_steps_shrink_submissions_and_chunks_and_quick_ones_restore_them() {
        let mut limiter = limiter(512);
        assert_eq!(state(&limiter), (512, CAUTIOUS_DISPATCHES));
        limiter.learn(timed(512, 0, 0.11));
        assert_eq!(state(&limiter), (128, 1));
        limiter.learn(timed(1, 0, 1e-5));
        assert_eq!(state(&limiter), (128, 1));
        // One step that seems to take no time is not believed.
        limiter.learn(timed(128, 0, 0.0));
        assert_eq!(state(&limiter), (128, 3));
        (0..3).for_each(|_| limiter.learn(timed(limiter.chunk(), 0, 0.003)));
        assert_eq!(state(&limiter), (512, 33));
    }

    #[test]
    fn a_small_gpu_starts_with_a_small_chunk_and_learns_nothing_from_a_step_that_compiled() {
        let mut limiter = limiter(64);
        let mut step = Step::default();
        step.add_span(0, 1, 0, 0..64);
        limiter.finished(&step, 300, None);
        assert_eq!(state(&limiter), (64, CAUTIOUS_DISPATCHES));
        limiter.learn(timed(64, 0, 0.001));
        assert_eq!(state(&limiter), (512, 12));
    }

    #[test]
    fn submissions_and_chunks_allow_for_the_depth() {
        let mut limiter = limiter(512);
        limiter.learn(timed(512, 0, 0.009));
        assert_eq!(state(&limiter), (512, 11));
        assert_eq!(limiter.limit_for(Work { rows: 512, depth: 12_288 }), 2);
        limiter.deepest = 32_768;
        limiter.learn(timed(512, 0, 0.009));
        assert_eq!(limiter.chunk(), 128);
    }
}
