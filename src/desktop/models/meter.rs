//! How far a download, a conversion or an upload has come, and how long the rest will take.

use std::time::{Duration, Instant};

use crate::Progress;

/// An estimate of the time left that came any earlier would be noise.
const SHORTEST_SAMPLE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct Meter {
    pub what: String,
    /// The bytes that are done, of `total`.
    pub done: u64,
    pub total: u64,
    at: Instant,
    /// When this task was first seen and how far it was then, as a resumed download does not start at 0.
    start: (Instant, u64),
}

impl Meter {
    pub fn new(Progress { what, done, total }: Progress, at: Instant) -> Self {
        Self { what: what.into(), done, total, at, start: (at, done) }
    }

    /// Returns this reading, timed from the start of `earlier` if that is of the same task.
    pub fn after(self, earlier: Option<&Self>) -> Self {
        let earlier = earlier.filter(|earlier| earlier.what == self.what && earlier.done <= self.done);
        Self { start: earlier.map_or(self.start, |earlier| earlier.start), ..self }
    }

    pub fn fraction(&self) -> f32 {
        self.done as f32 / self.total.max(1) as f32
    }

    pub fn time_left(&self) -> Option<Duration> {
        let (elapsed, advance) = (self.at - self.start.0, self.done - self.start.1);
        let seconds = elapsed.as_secs_f64() * self.total.saturating_sub(self.done) as f64 / advance as f64;
        Duration::try_from_secs_f64(seconds).ok().filter(|_| elapsed >= SHORTEST_SAMPLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_what_this_run_did_of_this_task() {
        let start = Instant::now();
        let at = |what, done, seconds| {
            Meter::new(Progress { what, done, total: 1000 }, start + Duration::from_secs(seconds))
        };
        let resumed = at("a", 600, 0);
        assert_eq!(at("a", 700, 10).after(Some(&resumed)).time_left(), Some(Duration::from_secs(30)));
        for reading in [at("a", 600, 10), at("a", 0, 10), at("b", 700, 10)] {
            assert_eq!(reading.after(Some(&resumed)).time_left(), None);
        }
    }
}
