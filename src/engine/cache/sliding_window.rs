//! What the sliding-window cache of each sequence slot holds.
//!
//! A layer with a window keeps its keys and values in a ring that belongs to the slot, and overwrites old positions.
//! A ring has room for a window and the longest step, so it can be rolled back by up to [`MAX_ROWS`] positions.

use std::ops::RangeInclusive;

use super::access::Namespace;
use super::prefix_cache::common_prefix_length;
use crate::engine::request::RequestId;
use crate::kernels::{MAX_ROWS, PAGE_TOKENS};

#[derive(Clone, Debug, Default)]
struct Ring {
    /// The request that has the slot, or had it last, and its namespace.
    owner: Option<(RequestId, Namespace)>,
    /// The owner's tokens that have been submitted to the GPU, as far as the host knows them.
    tokens: Vec<u32>,
    /// The most positions that were ever written, counting those of the sequence that the ring was copied from.
    furthest: usize,
}

/// A slot whose rings a new sequence could start from.
pub struct RingMatch {
    pub slot: u32,
    pub writer: RequestId,
    /// The positions of the new sequence before which the rings still hold a whole window.
    pub positions: RangeInclusive<usize>,
}

pub struct SlidingWindowCache {
    /// The positions in the ring of the narrowest window, were the context no limit.
    shortest_ring: usize,
    context: usize,
    /// One entry for each sequence slot, which stands for its rings in all layers.
    rings: Vec<Ring>,
}

impl SlidingWindowCache {
    pub fn new(shortest_ring: usize, context: usize) -> Self {
        Self { shortest_ring, context, rings: Vec::new() }
    }

    /// Adds empty rings, or drops the last ones.
    pub fn resize(&mut self, slots: usize) {
        self.rings.resize(slots, Ring::default());
    }

    /// Whether the slot's rings hold the window of an earlier sequence.
    pub fn is_filled(&self, slot: u32) -> bool {
        self.rings[slot as usize].owner.is_some()
    }

    /// The most pages of any ring, which are those of the context.
    pub fn longest_ring_pages(&self) -> u32 {
        self.context.div_ceil(PAGE_TOKENS) as u32
    }

    pub fn matches(&self, namespace: Namespace, tokens: &[u32]) -> Vec<RingMatch> {
        let mut found = Vec::new();
        for (slot, ring) in (0..).zip(&self.rings) {
            if let Some((writer, ring_namespace)) = ring.owner
                && ring_namespace == namespace
            {
                let has_wrapped = ring.furthest > self.shortest_ring;
                let oldest = if has_wrapped { ring.furthest - MAX_ROWS } else { 0 };
                found.push(RingMatch { slot, writer, positions: oldest..=common_prefix_length(&ring.tokens, tokens) });
            }
        }
        found
    }

    /// Gives a slot to a new sequence, which starts with a copy of the rings of the slot `source` if there is one.
    pub fn assign(&mut self, slot: u32, id: RequestId, namespace: Namespace, source: Option<u32>) {
        let furthest = source.map_or(0, |source| self.rings[source as usize].furthest);
        self.rings[slot as usize] = Ring { owner: Some((id, namespace)), tokens: Vec::new(), furthest };
    }

    /// Notes that the slot's first `positions` may have been written.
    pub fn note_written(&mut self, slot: u32, positions: usize) {
        let ring = &mut self.rings[slot as usize];
        ring.furthest = ring.furthest.max(positions);
    }

    /// Records what the slot's rings hold. `tokens` start at the sequence's first position.
    pub fn publish(&mut self, slot: u32, tokens: &[u32]) {
        let known = &mut self.rings[slot as usize].tokens;
        known.extend_from_slice(&tokens[known.len()..]);
    }

    /// Forgets the rings of a namespace in which no sequence is running.
    pub fn clear(&mut self, namespace: Namespace) {
        for ring in &mut self.rings {
            if ring.owner.is_some_and(|(_, ring_namespace)| ring_namespace == namespace) {
                *ring = Ring::default();
            }
        }
    }
}
