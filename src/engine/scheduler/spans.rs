//! Shares a step's token budget among the running sequences. Each gets at most one span of consecutive rows.

use std::ops::Range;

use super::Scheduler;
use crate::engine::batch::{HostToken, ScheduledBatch, SequenceOutputs};
use crate::engine::cache::SequenceCache;
use crate::engine::request::Prompt;
use crate::engine::sequence::{RunningSequence, Sequence};
use crate::kernels::{LogprobRequest, MAX_ROWS};

/// A step of the next batch bucket takes a fifth to a half longer, so up to a fifth more sequences gain by waiting.
const SEQUENCES_FOR_EACH_THAT_WAITS: usize = 5;

/// The most that one span may take of a step.
#[derive(Clone, Copy)]
struct Budget {
    rows: usize,
    /// The rows that may get logits.
    outputs: usize,
}

impl Scheduler {
    /// Leaves out the `decoding` sequences whose grammar masks would hold the step up. Each joins a later step, once its
    /// mask is ready. If nothing else could run, they all stay, since the forward pass then hides part of the wait.
    pub(super) fn without_slow_masks(&mut self, decoding: Vec<usize>, has_prefills: bool) -> Vec<usize> {
        let (patience, spawn) = (self.mask_patience, self.spawn_masks);
        let (slow, others): (Vec<_>, Vec<_>) =
            decoding.into_iter().partition(|index| self.running[*index].sequence.awaits_slow_mask(patience, spawn));
        if others.is_empty() && !has_prefills { slow } else { others }
    }

    /// Trims `decoding` to a full batch bucket if it is only a little larger. The sequences take turns to sit a step out,
    /// and each still gets its tokens sooner than from the slower steps of the next bucket.
    pub(super) fn fit_to_bucket(&mut self, decoding: &mut Vec<usize>) {
        let count = decoding.len();
        let Some(bucket) = count.checked_ilog2().map(|power| 1 << power) else { return };
        let excess = count - bucket;
        if excess == 0 || excess > bucket / SEQUENCES_FOR_EACH_THAT_WAITS {
            return;
        }
        let first = self.next_to_wait % count;
        self.next_to_wait = first + excess;
        decoding.rotate_left(first);
        decoding.drain(..excess);
        decoding.sort_unstable();
    }

    /// Adds one row for each of the `decoding` sequences, which are indices into `running`.
    pub(super) fn schedule_decodes(&mut self, mut decoding: Vec<usize>, batch: &mut ScheduledBatch) {
        if self.stages > 1 {
            // The first stage cannot see what the last one samples. Decodes go in groups, so that each stage has one.
            let group = decoding.len().div_ceil(self.stages);
            decoding.retain(|index| self.running[*index].sequence.pending_tokens == 0);
            decoding.truncate(group);
        }
        for index in decoding {
            self.add_span(index, self.budget_left(batch.step.rows.len() + 1, batch), batch);
        }
    }

    /// Shares up to `chunk` rows among the `prefilling` sequences, which are indices into `running`.
    ///
    /// The oldest gets half of the budget, or more if the others leave more. The rest goes to the shortest first. So a
    /// short prompt does not wait for a long one, and a long one ages: it becomes the oldest, and then cannot starve.
    pub(super) fn schedule_prefills(&mut self, mut prefilling: Vec<usize>, chunk: usize, batch: &mut ScheduledBatch) {
        let max_rows = (batch.step.rows.len() + chunk).min(MAX_ROWS);
        let Some((&mut oldest, others)) = prefilling.split_first_mut() else { return };
        others.sort_by_key(|index| self.running[*index].remaining_rows());

        let wanted_by_others: usize = others.iter().map(|index| self.running[*index].remaining_rows()).sum();
        let share = |all: usize| all.div_ceil(2).max(all.saturating_sub(wanted_by_others));
        let all = self.budget_left(max_rows, batch);
        self.add_span(oldest, Budget { rows: share(all.rows), outputs: share(all.outputs) }, batch);
        for &mut index in others {
            self.add_span(index, self.budget_left(max_rows, batch), batch);
        }
    }

    fn budget_left(&self, max_rows: usize, batch: &ScheduledBatch) -> Budget {
        Budget { rows: max_rows - batch.step.rows.len(), outputs: self.max_outputs - batch.step.outputs.len() }
    }

    /// Adds the next rows of the running sequence at `index`. The span stops early where a snapshot is due.
    fn add_span(&mut self, index: usize, budget: Budget, batch: &mut ScheduledBatch) {
        let RunningSequence { sequence, cache } = &mut self.running[index];
        let start = cache.num_computed_tokens;
        let snapshot = if self.cache.states.is_some() { sequence.next_snapshot(start) } else { None };
        let mut end = sequence.runnable_length().min(start + budget.rows).min(snapshot.unwrap_or(usize::MAX));
        if !sequence.wanted_logits(&(start..end)).is_empty() {
            end = end.min(start.max(sequence.next_logits) + budget.outputs);
        }
        if end <= start || budget.outputs == 0 {
            return;
        }

        let tokens = (start..end).map(|position| sequence.token(position));
        cache.upload_table(&mut batch.copies);
        let span = cache.add_span(&mut batch.step, start, tokens);
        let state = self.cache.advance(cache, end - start);
        span.state_in = state.read;
        span.state_out = state.written;
        span.adapter = sequence.lora_number();
        let first_row = span.first_row as usize;
        if snapshot == Some(end) {
            self.cache.snapshot(cache);
        }
        // A draft head pairs each position with the token after it, which for the span's last row is not in the step.
        if self.speculator.is_some()
            && let Some(&token) = sequence.tokens.get(end)
        {
            batch.host_tokens.push(HostToken { slot: cache.slot, position: end, token });
        }
        if let Prompt::Embeddings(values) = &sequence.request.prompt
            && start < sequence.prompt_length
        {
            let hidden_size = values.len() / sequence.prompt_length;
            let rows = values[start * hidden_size..end.min(sequence.prompt_length) * hidden_size].chunks(hidden_size);
            batch.embeddings.extend((first_row..).zip(rows.map(<[f32]>::to_vec)));
        }
        request_outputs(sequence, cache, start..end, batch);
    }
}

/// Asks for the logits, log-probabilities and sample that a sequence needs from the step's last rows, which run its
/// `positions`.
fn request_outputs(
    sequence: &mut Sequence,
    cache: &SequenceCache,
    positions: Range<usize>,
    batch: &mut ScheduledBatch,
) {
    let first_row = batch.step.rows.len() - positions.len();
    let row_of = |position: usize| (first_row + position - positions.start) as u32;
    let mut outputs = SequenceOutputs {
        first_output: batch.step.outputs.len(),
        first_logprob: batch.logprob_requests.len(),
        finishes: sequence.is_prefill_only() && positions.end == sequence.prompt_length,
        ..SequenceOutputs::empty(sequence.id)
    };

    let wanted = sequence.wanted_logits(&positions);
    batch.step.outputs.extend(wanted.clone().map(row_of));
    if !wanted.is_empty() {
        sequence.next_logits = wanted.end;
    }
    if sequence.request.prompt_logits {
        outputs.logits = wanted.clone();
    }
    if sequence.request.prompt_logprobs {
        // The logits at one position give the probability of the token at the next.
        outputs.prompt_logprobs = wanted.start + 1..(wanted.end + 1).min(sequence.prompt_length);
        let alternatives = sequence.request.logprobs.unwrap_or(0) as u32;
        for (position, output) in outputs.prompt_logprobs.clone().zip(outputs.first_output as u32..) {
            batch.logprob_requests.push(LogprobRequest {
                output,
                token: sequence.tokens[position],
                sample: 0,
                top_logprobs: alternatives,
            });
        }
    }

    let first_sample = batch.step.samples.len();
    if sequence.samples_at(positions.end) {
        let last = positions.end - 1;
        if !wanted.contains(&last) {
            batch.step.outputs.push(row_of(last));
        }
        batch.add_sample(sequence.sample_params(cache, 0), sequence.request.logprobs);
        sequence.pending_tokens += 1;
    }
    outputs.samples = first_sample..batch.step.samples.len();
    batch.sequences.push(outputs);
}
