//! The sizes of an engine's cache.

use serde::{Deserialize, Serialize};

use super::{CacheManager, PrefixCache, SlidingWindowCache, StatePool};
use crate::kernels::PAGE_TOKENS;
use crate::layers::{Capacity, StateSpec};

/// The sizes that memory planning has chosen. All devices of a split model, and a draft model, use the same ones.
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
        }
    }

    /// Makes the manager of an empty cache of these sizes, for the kinds of state that `spec` declares.
    pub fn manager(&self, spec: &StateSpec) -> CacheManager {
        let states = (spec.bytes_per_slot() > 0).then(|| StatePool::new(self.states));
        let windows =
            spec.shortest_ring().map(|shortest| SlidingWindowCache::new(self.sequences, shortest, self.context));
        CacheManager::new(self.sequences, PrefixCache::new(self.pages), states, windows)
    }

    /// The same sizes, as the layers' buffers are allocated by them.
    pub fn capacity(&self) -> Capacity {
        Capacity {
            pages: self.pages as u64,
            context_pages: self.context.div_ceil(PAGE_TOKENS) as u64,
            sequence_slots: self.sequences as u64,
            state_slots: self.states as u64,
        }
    }
}
