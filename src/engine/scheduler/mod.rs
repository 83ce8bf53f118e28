//! The scheduler: continuous batching with chunked prefill. It decides what each step runs, and accounts for what
//! comes back. It works on integers and never touches the GPU.
//!
//! A step is scheduled before the one ahead of it has been read back. Steps run in order, so pages and slots can change
//! hands at once, and whatever a step did for a sequence that has ended meanwhile is ignored.

mod admission;
mod growth;
mod outputs;
mod spans;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use growth::Growth;

use super::batch::ScheduledBatch;
use super::cache::{CacheConfig, CacheManager, FreeReason, StatePool};
use super::masks::{self, Spawn};
use super::request::RequestId;
use super::sequence::{RunningSequence, Sequence};
use super::speculation::{Speculator, StepKind};

/// How busy an engine is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Requests that are in the batch.
    pub running: usize,
    /// Requests that wait to be admitted to the batch.
    pub waiting: usize,
    /// Pages that the KV cache has now, each of 32 tokens.
    pub pages: usize,
    /// Pages that running requests hold. The others are empty, or keep a cached prefix until their room is needed.
    pub pages_in_use: usize,
    /// Slots of recurrent state that running requests hold.
    pub slots_in_use: usize,
    /// Snapshots of recurrent state that a later request could continue from.
    pub snapshots: usize,
    /// How often a request had to give up its pages and wait.
    pub preemptions: u64,
    /// How often a part of the cache has grown, or the cache was given back.
    pub resizes: u64,
    /// How many tokens a draft has proposed.
    pub drafted: u64,
    /// How many of the draft's tokens the model has accepted.
    pub accepted: u64,
}

pub struct Scheduler {
    /// The sequences in the batch. These and the waiting ones are in the order of their ids, which is that of arrival.
    running: Vec<RunningSequence>,
    waiting: VecDeque<Sequence>,
    cache: CacheManager,
    pub growth: Growth,
    /// The most rows of one step that can get logits.
    max_outputs: usize,
    /// The number of pipeline stages that a step passes through.
    pub stages: usize,
    pub speculator: Option<Speculator>,
    /// Whether a verify step is in flight. Until it has been read back, the lengths of its sequences are unknown.
    awaits_verify_step: bool,
    /// The steps that have been scheduled and not accounted for.
    steps_in_flight: usize,
    spawn_masks: Spawn,
    /// A step hides a mask of so many seconds behind its forward pass.
    mask_patience: f64,
    /// The place, among the decoding sequences, of the one whose turn it is to sit a step out.
    next_to_wait: usize,
    preemptions: u64,
    drafted: u64,
    accepted: u64,
}

impl Scheduler {
    pub fn new(config: &CacheConfig, cache: CacheManager, speculator: Option<Speculator>) -> Self {
        Self {
            running: Vec::new(),
            waiting: VecDeque::new(),
            cache,
            growth: Growth::new(config),
            max_outputs: config.outputs,
            stages: 1,
            speculator,
            awaits_verify_step: false,
            steps_in_flight: 0,
            spawn_masks: masks::spawn,
            mask_patience: f64::INFINITY,
            next_to_wait: 0,
            preemptions: 0,
            drafted: 0,
            accepted: 0,
        }
    }

    /// Queues a sequence whose id is higher than all before.
    pub fn add(&mut self, sequence: Sequence) {
        self.growth.is_releasing = false;
        self.waiting.push_back(sequence);
    }

    /// Ends a request, whether it runs or waits.
    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let sequence = match self.running_index(id) {
            Some(index) => self.free(index, FreeReason::Ended),
            None => self.waiting.remove(self.waiting_index(id)?)?,
        };
        self.growth.is_blocked = false;
        if sequence.namespace.is_private() {
            self.cache.clear(sequence.namespace);
            if let Some(speculator) = &mut self.speculator {
                speculator.clear(sequence.namespace);
            }
        }
        Some(sequence)
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn occupancy(&self) -> Occupancy {
        let CacheManager { prefix_cache, states, .. } = &self.cache;
        Occupancy {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: prefix_cache.count(),
            pages_in_use: prefix_cache.count() - prefix_cache.available(&[]),
            slots_in_use: states.as_ref().map_or(0, StatePool::in_use),
            snapshots: states.as_ref().map_or(0, StatePool::snapshot_count),
            preemptions: self.preemptions,
            resizes: self.growth.resizes,
            drafted: self.drafted,
            accepted: self.accepted,
        }
    }

    /// Schedules the next token of the decoding sequences, and up to `chunk` rows of prefill. Returns `None` if
    /// nothing can run yet.
    pub fn schedule(&mut self, chunk: usize) -> Option<ScheduledBatch> {
        let batch = self.fill_batch(chunk);
        self.steps_in_flight += usize::from(batch.is_some());
        self.growth.is_blocked = self.steps_in_flight == 0 && self.running.is_empty() && !self.waiting.is_empty();
        batch
    }

    fn fill_batch(&mut self, chunk: usize) -> Option<ScheduledBatch> {
        if self.awaits_verify_step {
            return None;
        }
        let mut batch = ScheduledBatch { step: self.cache.empty_step(), ..ScheduledBatch::default() };
        for RunningSequence { sequence, cache } in &mut self.running {
            self.cache.publish(cache, &sequence.tokens);
        }
        self.grow_or_preempt();
        let has_admitted = self.admit(&mut batch);
        // An admission needs its step, even without rows, since the step makes its copies and prepares the sampler.
        if let Some(speculator) = self.speculator.as_mut().filter(|_| !has_admitted) {
            match speculator.plan(&mut self.running, &mut self.cache, chunk, self.steps_in_flight == 0, &mut batch) {
                StepKind::Plain => {}
                StepKind::Wait => return None,
                StepKind::Verify => {
                    self.awaits_verify_step = true;
                    return Some(batch);
                }
            }
        }

        let (decoding, prefilling): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|index| self.running[*index].is_decoding());
        let mut decoding = self.without_slow_masks(decoding, !prefilling.is_empty());
        // Prefills, drafts and a pipeline's groups would change the step's size again.
        if prefilling.is_empty() && self.speculator.is_none() && self.stages == 1 {
            self.fit_to_bucket(&mut decoding);
        }
        self.schedule_decodes(decoding, &mut batch);
        self.schedule_prefills(prefilling, chunk, &mut batch);
        (has_admitted || !batch.step.rows.is_empty()).then_some(batch)
    }

    fn running_index(&self, id: RequestId) -> Option<usize> {
        self.running.binary_search_by_key(&id, |running| running.sequence.id).ok()
    }

    fn waiting_index(&self, id: RequestId) -> Option<usize> {
        self.waiting.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }

    /// Finds a sequence that a step in flight had. It may have been preempted since, or have ended.
    fn find(&mut self, id: RequestId) -> Option<&mut Sequence> {
        match self.running_index(id) {
            Some(index) => Some(&mut self.running[index].sequence),
            None => self.waiting_index(id).map(|index| &mut self.waiting[index]),
        }
    }

    fn free(&mut self, index: usize, reason: FreeReason) -> Sequence {
        let RunningSequence { sequence, cache } = self.running.remove(index);
        if let Some(speculator) = &mut self.speculator {
            speculator.free(cache.slot, &sequence.tokens, reason);
        }
        self.cache.free(cache, &sequence.tokens, reason);
        sequence
    }
}
