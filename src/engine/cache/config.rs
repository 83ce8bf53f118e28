//! The sizes of an engine's cache.

use serde::{Deserialize, Serialize};

use super::{CacheManager, CacheSize, SlidingWindowCache, StatePool};
use crate::kernels::PAGE_TOKENS;
use crate::layers::{Capacity, StateSpec};

/// The sizes that memory planning lets the cache grow to. All devices of a split model, and a draft model, use the same.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CacheConfig {
    /// The longest sequence, in tokens.
    pub context: usize,
    /// The pages of the KV cache, which all sequences share.
    pub pages: usize,
    /// The number of sequence slots.
    pub sequences: usize,
    /// The number of recurrent states, snapshots included, if the model has recurrent layers.
    pub states: usize,
    /// The most rows of one step that get logits.
    pub outputs: usize,
    /// The most rows of a step that verifies draft tokens.
    pub verify_rows: usize,
    /// The size that the cache starts with, and returns to when it is given back.
    pub initial: CacheSize,
}

impl CacheConfig {
    /// The sizes that two devices can both hold.
    pub fn common(self, other: Self) -> Self {
        Self {
            context: self.context.min(other.context),
            pages: self.pages.min(other.pages),
            sequences: self.sequences.min(other.sequences),
            states: self.states.min(other.states),
            outputs: self.outputs.min(other.outputs),
            verify_rows: self.verify_rows.min(other.verify_rows),
            initial: self.initial.combine(other.initial, usize::min),
        }
    }

    /// The largest size of the cache.
    pub fn limit(&self) -> CacheSize {
        CacheSize { slots: self.sequences, states: self.states, table_rows: self.sequences, pages: self.pages }
    }

    /// Makes the manager of an empty cache of the initial size, for the kinds of state that `spec` declares.
    pub fn manager(&self, spec: &StateSpec) -> CacheManager {
        let states = (spec.bytes_per_slot() > 0).then(StatePool::new);
        let windows = spec.shortest_ring().map(|shortest| SlidingWindowCache::new(shortest, self.context));
        CacheManager::new(self, states, windows)
    }

    /// The entries of one sequence slot among the GPU's block tables: the slot's number, and then its pages.
    pub fn table_length(&self) -> usize {
        1 + self.context.div_ceil(PAGE_TOKENS)
    }

    /// A size of the cache, as the layers' buffers are allocated by it.
    pub fn capacity(&self, size: CacheSize) -> Capacity {
        Capacity {
            pages: size.pages as u64,
            context_pages: self.context.div_ceil(PAGE_TOKENS) as u64,
            sequence_slots: size.slots as u64,
            state_slots: size.states as u64,
        }
    }
}
