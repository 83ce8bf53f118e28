//! Measures a reply's speed in tokens a second.

use std::time::{Duration, Instant};

/// Times one reply. Prefill lasts until its first tokens come, and decoding from then on.
pub struct ReplyTimer {
    start: Instant,
    first: Option<Reading>,
    last: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    tokens: usize,
    elapsed: Duration,
}

impl ReplyTimer {
    /// Starts the clock, as the request is submitted.
    pub fn start() -> Self {
        Self { start: Instant::now(), first: None, last: None }
    }

    /// Notes that the reply now has `tokens` tokens in all.
    pub fn record(&mut self, tokens: usize) {
        if tokens > 0 {
            self.last = Some(Reading { tokens, elapsed: self.start.elapsed() });
            self.first = self.first.or(self.last);
        }
    }

    /// Returns the rate at which the prompt's `computed_tokens` were prefilled, which leaves out the cached ones.
    #[cfg(feature = "cli")]
    pub fn prefill_rate(&self, computed_tokens: usize) -> Option<f64> {
        rate(computed_tokens, self.first.map_or_else(|| self.start.elapsed(), |first| first.elapsed))
    }

    /// Returns the decode rate, once tokens have come after the first ones.
    pub fn decode_rate(&self) -> Option<f64> {
        let (first, last) = (self.first?, self.last?);
        rate(last.tokens - first.tokens, last.elapsed - first.elapsed)
    }
}

fn rate(tokens: usize, time: Duration) -> Option<f64> {
    Some(tokens as f64 / time.as_secs_f64()).filter(|rate| rate.is_normal())
}
