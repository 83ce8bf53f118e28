//! The steps of a draft that is a whole model. It has a cache of its own, under the same rules of access as the
//! target's. It prefills a sequence only when it is to propose tokens, so it costs nothing while it is not used.

use std::collections::HashMap;
use std::iter::once;
use std::mem::take;

use super::drafted::DraftedSequence;
use crate::engine::batch::DraftStep;
use crate::engine::cache::{CacheManager, CacheQuery, CacheSize, Copies, FreeReason, Namespace, SequenceCache};
use crate::engine::sequence::RunningSequence;
use crate::kernels::{Step, TOKEN_PLACEHOLDER};

pub struct DraftModelCache {
    manager: CacheManager,
    /// Each sequence's part of the draft's cache, by the sequence's slot in the target.
    sequences: HashMap<u32, SequenceCache>,
    /// The copies that newly allocated sequences need before the draft's next step.
    copies: Copies,
}

impl DraftModelCache {
    pub fn new(manager: CacheManager) -> Self {
        Self { manager: manager.for_draft_model(), sequences: HashMap::new(), copies: Copies::default() }
    }

    pub fn resize(&mut self, size: CacheSize) {
        self.manager.resize(size);
        if size.is_zero() {
            self.copies = Copies::default();
        }
    }

    pub fn states_per_sequence(&self) -> usize {
        self.manager.states.as_ref().map_or(0, |states| states.per_sequence)
    }

    /// Finds pages for the sequence and for all but the last of `length` draft tokens. Returns false if there are too
    /// few.
    pub fn reserve(&mut self, running: &RunningSequence, length: usize) -> bool {
        let RunningSequence { sequence, cache: target } = running;
        let positions = sequence.tokens.len() + length - 1;
        if let Some(cache) = self.sequences.get_mut(&target.slot) {
            return self.manager.grow(cache, positions);
        }
        let namespace = sequence.namespace.without_lora();
        let query = CacheQuery { namespace, needs_table_row: false, ..sequence.cache_query() };
        let Some(cache) = self.manager.allocate(query, positions, &mut self.copies) else { return false };
        self.sequences.insert(target.slot, cache);
        true
    }

    pub fn free(&mut self, target_slot: u32, tokens: &[u32], reason: FreeReason) {
        if let Some(cache) = self.sequences.remove(&target_slot) {
            self.manager.free(cache, tokens, reason);
        }
    }

    pub fn clear(&mut self, namespace: Namespace) {
        self.manager.clear(namespace.without_lora());
    }

    /// If the draft has more than `max_rows` to prefill before it can propose tokens, gives a step of so many rows.
    pub fn catch_up(&mut self, drafted: &[DraftedSequence], max_rows: usize) -> Option<DraftStep> {
        let remaining_prefill: usize =
            drafted.iter().map(|drafted| drafted.sequence.tokens.len() - self.num_computed_tokens(drafted)).sum();
        if remaining_prefill <= max_rows {
            return None;
        }
        let mut step = self.manager.empty_step();
        for drafted in drafted {
            let end = self.num_computed_tokens(drafted) + max_rows - step.rows.len();
            self.add_known_tokens(drafted, end.min(drafted.last_position()), &mut step);
        }
        Some(DraftStep { step, copies: take(&mut self.copies) })
    }

    /// One step for each draft token. The first runs the tokens that the draft has not seen. The later ones run draft
    /// tokens, which are forgotten afterwards, so they write their recurrent state to borrowed places.
    pub fn autoregressive_steps(&mut self, drafted: &[DraftedSequence]) -> Vec<DraftStep> {
        let longest = drafted.iter().map(|drafted| drafted.length).max().unwrap_or(0);
        let mut steps: Vec<Step> = (0..longest).map(|_| self.manager.empty_step()).collect();
        let mut all_borrowed = Vec::new();
        for drafted in drafted {
            let known = drafted.sequence.tokens.len();
            let mut state = self.add_known_tokens(drafted, known, &mut steps[0]);
            let cache = &self.sequences[&drafted.cache.slot];
            let borrowed = self.manager.borrow_states();
            self.manager.note_written(cache, known + drafted.length - 1);
            for (index, step) in steps[..drafted.length].iter_mut().enumerate() {
                if index > 0 {
                    let span = cache.add_span(step, known + index - 1, once(TOKEN_PLACEHOLDER));
                    span.sequence_slot = drafted.cache.slot;
                    span.state_in = state;
                    span.state_out = borrowed[index % 2];
                    state = span.state_out;
                }
                drafted.sample_draft_token(index, step, step.rows.len() - 1);
            }
            all_borrowed.push(borrowed);
        }
        for borrowed in all_borrowed {
            self.manager.return_states(borrowed);
        }
        // The first step takes the copies, and leaves none for the others.
        steps.into_iter().map(|step| DraftStep { step, copies: take(&mut self.copies) }).collect()
    }

    fn num_computed_tokens(&self, drafted: &DraftedSequence) -> usize {
        self.sequences[&drafted.cache.slot].num_computed_tokens
    }

    /// Adds the sequence's rows up to `end`, if it has any left, and returns the recurrent state that they leave.
    fn add_known_tokens(&mut self, drafted: &DraftedSequence, end: usize, step: &mut Step) -> u32 {
        let Some(cache) = self.sequences.get_mut(&drafted.cache.slot) else { return 0 };
        cache.upload_table(&mut self.copies);
        let start = cache.num_computed_tokens;
        if start >= end {
            return 0;
        }
        let tokens = &drafted.sequence.tokens;
        let span = cache.add_span(step, start, tokens[start..end].iter().copied());
        // Rings go by the draft's own slot, which precedes the block table, and draft tokens by the target's.
        span.sequence_slot = drafted.cache.slot;
        let state = self.manager.advance(cache, end - start);
        span.state_in = state.read;
        span.state_out = state.written;
        self.manager.publish(cache, tokens);
        state.written
    }
}
