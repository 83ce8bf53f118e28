//! What each seat's rings hold. A ring is the cache of a layer with a window, and forgets old positions.

use std::ops::RangeInclusive;

use super::prefix_cache::common_start;
use crate::kernels::{MAX_ROWS, PAGE_TOKENS};

#[derive(Clone, Debug, Default)]
struct Contents {
    adapter: u32,
    /// Those that are known and have been submitted.
    tokens: Vec<u32>,
    /// The most positions that were ever written, counting those of the sequence that it was copied from.
    furthest: usize,
}

pub struct SlidingWindowCache {
    /// The positions in the ring of the narrowest window, were the context no limit.
    shortest: usize,
    context: usize,
    seats: Vec<Contents>,
}

impl SlidingWindowCache {
    pub fn new(seats: usize, shortest: usize, context: usize) -> Self {
        Self { shortest, context, seats: vec![Contents::default(); seats] }
    }

    /// In pages, as a step states it.
    pub fn longest(&self) -> u32 {
        self.context.div_ceil(PAGE_TOKENS) as u32
    }

    /// For each seat, the positions of `tokens` before which its rings still have the window. A ring has room for a
    /// window and the longest step.
    pub fn reaches(&self, adapter: u32, tokens: &[u32]) -> Vec<RangeInclusive<usize>> {
        let reach = |ring: &Contents| {
            let oldest = if ring.furthest <= self.shortest { 0 } else { ring.furthest - MAX_ROWS };
            oldest..=if ring.adapter == adapter { common_start(&ring.tokens, tokens) } else { 0 }
        };
        self.seats.iter().map(reach).collect()
    }

    /// Gives a seat a new sequence, which starts with a copy of the rings of `source` if there is one.
    pub fn restart(&mut self, seat: u32, adapter: u32, source: Option<u32>) {
        let furthest = source.map_or(0, |source| self.seats[source as usize].furthest);
        self.seats[seat as usize] = Contents { adapter, tokens: Vec::new(), furthest };
    }

    pub fn advance(&mut self, seat: u32, num_computed_tokens: usize) {
        let ring = &mut self.seats[seat as usize];
        ring.furthest = ring.furthest.max(num_computed_tokens);
    }

    /// `tokens` are all of the sequence's so far.
    pub fn publish(&mut self, seat: u32, tokens: &[u32]) {
        let known = &mut self.seats[seat as usize].tokens;
        known.extend_from_slice(&tokens[known.len()..]);
    }
}
