//! Speculative decoding. A draft proposes the next few tokens of each sequence, and one *verify step* of the target
//! model checks them all, by rejection sampling on the GPU. This module plans such steps; like the scheduler, it works
//! on integers.
//!
//! Draft tokens come from [n-gram look-up](ngram), from a [draft head](draft_head) that reads the target's hidden
//! states, or from a separate [draft model](draft_model). The [controller] chooses how many are worth their time.
//!
//! A verify step has no prefill. While prompts are being read, verify steps take turns with the steps that read them.

mod controller;
mod draft_head;
mod draft_model;
mod drafted;
mod ngram;

use std::iter::{once, repeat_n};

use controller::DraftBudget;
pub use controller::{Acceptance, DraftLengthController};
use draft_model::DraftModelCache;
use drafted::DraftedSequence;
use ngram::NgramMatch;

use super::batch::{HostToken, ScheduledBatch, SequenceOutputs, StepShape};
use super::cache::{CacheConfig, CacheManager, CacheSize, FreeReason, Namespace};
use super::sequence::{RunningSequence, Sequence};
use crate::kernels::{MAX_ROWS, MAX_SPANS, MAX_VERIFY_ROWS, SampleParams, TOKEN_PLACEHOLDER};
use crate::layers::DraftMethod;

/// The rows that a verify step of so many sequences may have: three draft tokens for each, as far as a step has room
/// for their samples, and more for a few.
pub fn verify_rows(sequences: usize) -> usize {
    (4 * sequences).next_power_of_two().clamp(MAX_VERIFY_ROWS, MAX_SPANS)
}

/// What the next step should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    /// A step without draft tokens.
    Plain,
    /// No step yet. A verify step starts from each sequence's last token, and those have still to be read back.
    Wait,
    Verify,
}

pub struct Speculator {
    /// How the draft makes its tokens; `None` stands for n-gram look-up.
    method: Option<DraftMethod>,
    draft_model: Option<DraftModelCache>,
    context: usize,
    max_verify_rows: usize,
    /// Whether the last step that was planned is a verify step.
    has_just_verified: bool,
    pub controller: DraftLengthController,
}

impl Speculator {
    /// `draft_cache` is the cache of a draft that is a whole model.
    pub fn new(method: Option<DraftMethod>, draft_cache: Option<CacheManager>, config: &CacheConfig) -> Self {
        let controller = DraftLengthController::new(default_draft_length(method));
        Self {
            method,
            draft_model: draft_cache.map(DraftModelCache::new),
            context: config.context,
            max_verify_rows: config.verify_rows,
            has_just_verified: false,
            controller,
        }
    }

    /// Forgets what earlier verify steps have shown.
    #[cfg(any(test, feature = "cli"))]
    pub fn restart(&mut self, pinned_length: Option<usize>) {
        self.controller = DraftLengthController::new(default_draft_length(self.method));
        self.controller.pinned_length = pinned_length;
    }

    /// Frees what a draft model holds for the sequence in the target's `slot`.
    pub fn free(&mut self, slot: u32, tokens: &[u32], reason: FreeReason) {
        if let Some(draft_model) = &mut self.draft_model {
            draft_model.free(slot, tokens, reason);
        }
    }

    /// Gives a draft model's cache the size that the target's has got.
    pub fn resize(&mut self, size: CacheSize) {
        if let Some(draft_model) = &mut self.draft_model {
            draft_model.resize(size);
        }
    }

    /// The recurrent states that a draft model needs for each sequence.
    pub fn states_per_sequence(&self) -> usize {
        self.draft_model.as_ref().map_or(0, DraftModelCache::states_per_sequence)
    }

    /// Drops what a draft model has cached in a namespace.
    pub fn clear(&mut self, namespace: Namespace) {
        if let Some(draft_model) = &mut self.draft_model {
            draft_model.clear(namespace);
        }
    }

    /// Chooses the kind of the next step, and fills in `batch` if that is a verify step. `chunk` is the most rows that
    /// a draft model should prefill at once, and `is_drained` says that no step is in flight.
    pub fn plan(
        &mut self,
        running: &mut [RunningSequence],
        cache: &mut CacheManager,
        chunk: usize,
        is_drained: bool,
        batch: &mut ScheduledBatch,
    ) -> StepKind {
        let has_prefills = running.iter().any(|running| !running.can_speculate() && running.remaining_rows() > 0);
        let mut running: Vec<_> = running.iter_mut().filter(|running| running.can_speculate()).collect();
        let is_turn_of_prefills = std::mem::take(&mut self.has_just_verified) && has_prefills;
        if is_turn_of_prefills || running.is_empty() {
            return StepKind::Plain;
        }
        if !has_prefills {
            batch.shape = Some(StepShape { sequences: running.len(), length: 0 });
        }
        // Each sequence takes one row of a verify step for its last token, and one for each draft token.
        let rows = verify_rows(running.len()).min(self.max_verify_rows);
        let max_length = (rows / running.len()).saturating_sub(1);
        if max_length == 0 {
            return StepKind::Plain;
        }
        let (ngrams, mut budgets): (Vec<_>, Vec<_>) =
            running.iter().map(|running| self.draft_budget(&running.sequence, max_length)).unzip();
        // The blocks of all sequences are one step of the draft.
        for budget in budgets.iter_mut().skip(MAX_ROWS / self.block_rows().unwrap_or(1)) {
            budget.max_length = 0;
        }
        let chosen_length =
            if has_prefills { self.controller.winning_length(&budgets) } else { self.controller.length(&budgets) };
        if chosen_length > 0 && !is_drained {
            return StepKind::Wait;
        }

        let mut lengths = Vec::new();
        for (running, budget) in running.iter_mut().zip(&budgets) {
            let length = chosen_length.min(budget.max_length);
            let has_room = length > 0 && self.reserve(running, cache, length);
            lengths.push(if has_room { length } else { 0 });
        }
        let longest = lengths.iter().copied().max().unwrap_or(0);
        if longest == 0
            || !self.add_draft_steps(&DraftedSequence::longest_first(&running, &lengths), cache, chunk, batch)
        {
            return StepKind::Plain;
        }
        batch.shape = Some(StepShape { sequences: running.len(), length: longest });
        self.has_just_verified = true;
        for ((running, length), ngram) in running.iter_mut().zip(lengths).zip(ngrams) {
            for (position, token) in (running.sequence.tokens.len()..).zip(ngram.tokens).take(length) {
                batch.host_tokens.push(HostToken { slot: running.cache.slot, position, token });
            }
            let outputs = self.add_verify_span(running, cache, length, batch);
            batch.sequences.push(SequenceOutputs { draft_class: ngram.matched, ..outputs });
        }
        StepKind::Verify
    }

    /// The rows that a block draft runs for each sequence, however few of its tokens are verified.
    fn block_rows(&self) -> Option<usize> {
        match self.method {
            Some(DraftMethod::Block { rows, .. }) => Some(rows as usize),
            _ => None,
        }
    }

    /// Finds how many tokens could be drafted for a sequence, and with n-gram look-up also which.
    fn draft_budget(&self, sequence: &Sequence, max_length: usize) -> (NgramMatch, DraftBudget) {
        let mut ngram = NgramMatch::default();
        let available = match self.method {
            None => {
                ngram = ngram::look_up(&sequence.tokens, &sequence.request.end_tokens);
                ngram.tokens.len()
            }
            Some(DraftMethod::Block { rows, .. }) => rows as usize - 1,
            // Another model cannot read this one's embeddings.
            Some(DraftMethod::DraftModel) if !sequence.is_text() => 0,
            Some(DraftMethod::AutoregressiveHead | DraftMethod::DraftModel) => max_length,
        };
        let max_length = available.min(max_length).min(sequence.tokens_left().saturating_sub(1));
        let budget = DraftBudget { class: ngram.matched, max_length };
        (ngram, budget)
    }

    /// Finds pages for `length` draft tokens, in the target's cache and in a draft model's. Returns false if there are
    /// too few.
    fn reserve(&mut self, running: &mut RunningSequence, cache: &mut CacheManager, length: usize) -> bool {
        let rows = self.block_rows().unwrap_or(length + 1);
        let positions = (running.cache.num_computed_tokens + rows).min(self.context);
        cache.note_written(&running.cache, positions);
        cache.grow(&mut running.cache, positions)
            && self.draft_model.as_mut().is_none_or(|draft_model| draft_model.reserve(running, length))
    }

    /// Adds the draft's steps. Returns false if a draft model has too much to prefill before it can propose tokens.
    fn add_draft_steps(
        &mut self,
        drafted: &[DraftedSequence],
        cache: &CacheManager,
        chunk: usize,
        batch: &mut ScheduledBatch,
    ) -> bool {
        if let Some(draft_model) = &mut self.draft_model {
            if let Some(step) = draft_model.catch_up(drafted, chunk.max(2 * verify_rows(drafted.len()))) {
                batch.draft_steps = vec![step];
                batch.shape = None;
                return false;
            }
            batch.draft_steps = draft_model.autoregressive_steps(drafted);
        } else if let Some(DraftMethod::Block { rows, mask }) = self.method {
            batch.draft_steps = vec![draft_head::block_step(drafted, cache, rows as usize, mask, self.context)];
        } else if self.method.is_some() {
            batch.draft_steps = draft_head::autoregressive_steps(drafted, cache);
        }
        true
    }

    /// Adds the sequence's last token and its `length` draft tokens to the target's step, with a sample after each.
    fn add_verify_span(
        &self,
        running: &mut RunningSequence,
        manager: &mut CacheManager,
        length: usize,
        batch: &mut ScheduledBatch,
    ) -> SequenceOutputs {
        let RunningSequence { sequence, cache } = running;
        let tokens = once(sequence.token(cache.num_computed_tokens)).chain(repeat_n(TOKEN_PLACEHOLDER, length));
        cache.upload_table(&mut batch.copies);
        let span = cache.add_span(&mut batch.step, cache.num_computed_tokens, tokens);
        let state = manager.advance(cache, length + 1);
        span.state_in = state.read;
        span.state_out = state.written;
        span.adapter = sequence.lora_number();
        let first_row = span.first_row as usize;
        let first_logprob = batch.logprob_requests.len();
        for index in 0..=length {
            let mut params = sequence.sample_params(cache, index);
            params.flags |= SampleParams::VERIFIES;
            // Rejection sampling needs the draft's probabilities, unless the draft token was certain.
            if index < length && self.method.is_some() && params.temperature > 0.0 {
                params.flags |= SampleParams::WEIGHED;
            }
            batch.step.outputs.push((first_row + index) as u32);
            batch.add_sample(params, sequence.request.logprobs);
            // The odd rows of the scores are the draft's.
            batch.step.samples[first_row + index].score_row *= 2;
        }
        sequence.pending_tokens += length + 1;
        let samples = first_row..first_row + length + 1;
        SequenceOutputs { first_logprob, samples, ..SequenceOutputs::empty(sequence.id) }
    }
}

/// The draft length to start with. It fills a bucket of rows, so one more token would need a larger and slower one.
fn default_draft_length(method: Option<DraftMethod>) -> usize {
    match method {
        None => 7,
        Some(DraftMethod::AutoregressiveHead | DraftMethod::DraftModel) => 3,
        Some(DraftMethod::Block { rows, .. }) => rows as usize - 1,
    }
}
