//! Which sequences are in the batch: admission in the order of arrival, and preemption when pages run out.

use super::Scheduler;
use crate::engine::batch::ScheduledBatch;
use crate::engine::cache::{FreeReason, common_prefix_length};
use crate::engine::sequence::{RunningSequence, Sequence, SharedPrefix};
use crate::kernels::PAGE_TOKENS;

impl Scheduler {
    /// Gives every running sequence the pages for its next token. If they run out, the youngest sequence is preempted,
    /// and later continues from what is left of its pages in the prefix cache.
    pub(super) fn grow_or_preempt(&mut self) {
        let mut index = 0;
        while let Some(RunningSequence { sequence, cache }) = self.running.get_mut(index) {
            if self.cache.grow(cache, sequence.runnable_length()) {
                index += 1;
            } else {
                let youngest = self.free(self.running.len() - 1, FreeReason::Preempted);
                let place = self.waiting.partition_point(|sequence| sequence.id < youngest.id);
                self.waiting.insert(place, youngest);
                self.preemptions += 1;
            }
        }
    }

    /// Admits waiting sequences in their order, and says whether it admitted any. No sequence overtakes one that lacks
    /// pages, so a long prompt cannot be kept out by a stream of short ones.
    pub(super) fn admit(&mut self, batch: &mut ScheduledBatch) -> bool {
        let already_running = self.running.len();
        let mut index = 0;
        while self.cache.free_slot_count() > 0
            && let Some(next) = self.waiting.get_mut(index)
        {
            // A preempted sequence first has to learn the tokens that were sampled for it.
            if next.pending_tokens > 0 {
                break;
            }
            next.awaited_prefix = prefix_to_await(next, &self.running);
            if next.awaited_prefix.is_some() {
                index += 1;
                continue;
            }
            if self.asks_for_pages(index) {
                break;
            }
            let next = &mut self.waiting[index];
            let Some(cache) = self.cache.allocate(next.cache_query(), next.runnable_length(), &mut batch.copies) else {
                break;
            };
            next.cached_tokens.get_or_insert(cache.num_computed_tokens);
            batch.sampler_inits.extend(cache.table_row.map(|row| next.sampler_init(row)));
            let sequence = self.waiting.remove(index).expect("the sequence was just found at this index");
            let place = self.running.partition_point(|running| running.sequence.id < sequence.id);
            self.running.insert(place, RunningSequence { sequence, cache });
        }
        self.running.len() > already_running
    }
}

/// Looks for a running prefill that is about to complete a page which `waiting` could reuse.
///
/// Waiting shows in a request's latency, so it follows the cache's rules: one namespace, and whole pages. A sequence
/// waits only for older ones, which bounds its wait however many similar requests arrive after it.
fn prefix_to_await(waiting: &Sequence, running: &[RunningSequence]) -> Option<SharedPrefix> {
    let max_cached = waiting.cache_query().max_cached;
    // The sequence that it has been waiting for is the likeliest, and is tried first.
    let awaited = waiting.awaited_prefix.and_then(|known| {
        running.binary_search_by_key(&known.owner, |running| running.sequence.id).ok().map(|index| &running[index])
    });
    for RunningSequence { sequence: other, cache } in awaited.into_iter().chain(running) {
        let page_end = (cache.num_computed_tokens / PAGE_TOKENS + 1) * PAGE_TOKENS;
        if other.namespace != waiting.namespace || other.id > waiting.id || page_end > other.prompt_length {
            continue;
        }
        // Long prompts are compared once, and not again at each step of the wait.
        let length = match waiting.awaited_prefix {
            Some(known) if known.owner == other.id => known.length,
            _ => common_prefix_length(&waiting.tokens[..max_cached], &other.tokens[..other.prompt_length]),
        };
        if page_end <= length {
            return Some(SharedPrefix { owner: other.id, length });
        }
    }
    None
}
