//! Decides what each step runs, and accounts for what comes back. It works on integers and never touches the GPU.
//!
//! A step is scheduled before the one ahead of it has been read back. Steps run in order, so pages and seats can change
//! hands at once, and whatever a step did for a sequence that has ended meanwhile is ignored.

mod outputs;

use std::collections::VecDeque;

use super::batch::{HostToken, ScheduledBatch, SequenceOutputs};
use super::cache::{CacheManager, SequenceCache};
use super::sequence::Sequence;
use super::speculation::{Speculator, StepKind};
use super::{Prompt, RequestId};
use crate::kernels::{Inquiry, MAX_ROWS};

/// How busy an engine is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Requests that have a place in the batch.
    pub running: usize,
    /// Requests that wait for one.
    pub waiting: usize,
    /// Pages of the cache, each of 32 tokens.
    pub pages: usize,
    /// Those that running requests hold. The others are empty, or keep a prefix until their room is needed.
    pub pages_in_use: usize,
    /// Slots of recurrent state that running requests hold.
    pub slots_in_use: usize,
    /// Recurrent states that a later request could go on from.
    pub snapshots: usize,
    /// How often a request had to give up its pages and wait.
    pub preemptions: u64,
    /// How many tokens a draft has proposed.
    pub drafted: u64,
    /// How many of them the model has accepted.
    pub accepted: u64,
}

pub struct Scheduler {
    /// The oldest first.
    running: Vec<(Sequence, SequenceCache)>,
    waiting: VecDeque<Sequence>,
    seats: CacheManager,
    max_outputs: usize,
    /// The devices that a step passes through.
    pub stages: usize,
    pub speculator: Option<Speculator>,
    /// Until a round has been read back, nobody knows how long its sequences are.
    awaits_verify_step: bool,
    preemptions: u64,
    drafted: u64,
    accepted: u64,
}

impl Scheduler {
    pub fn new(seats: CacheManager, max_outputs: usize, speculator: Option<Speculator>) -> Self {
        let (running, waiting, awaits_verify_step, preemptions, drafted, accepted) = Default::default();
        Self {
            running,
            waiting,
            seats,
            max_outputs,
            stages: 1,
            speculator,
            awaits_verify_step,
            preemptions,
            drafted,
            accepted,
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let Some(index) = self.running.iter().position(|(sequence, _)| sequence.id == id) else {
            return self.waiting.remove(self.waiting.iter().position(|sequence| sequence.id == id)?);
        };
        Some(self.unseat(index))
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn occupancy(&self) -> Occupancy {
        let CacheManager { pages, slots, .. } = &self.seats;
        Occupancy {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: pages.count(),
            pages_in_use: pages.count() - pages.obtainable(&[]),
            slots_in_use: slots.as_ref().map_or(0, |slots| slots.in_use()),
            snapshots: slots.as_ref().map_or(0, |slots| slots.snapshot_count()),
            preemptions: self.preemptions,
            drafted: self.drafted,
            accepted: self.accepted,
        }
    }

    /// The next token of every reply, and then up to `chunk` rows of prompts. `None` if nothing can run yet.
    pub fn schedule(&mut self, chunk: usize) -> Option<ScheduledBatch> {
        if self.awaits_verify_step {
            return None;
        }
        let mut batch = ScheduledBatch { step: self.seats.empty_step(), ..ScheduledBatch::default() };
        for (sequence, seat) in &mut self.running {
            self.seats.publish(seat, &sequence.tokens);
        }
        self.make_room();
        let admitted = self.admit(&mut batch);
        let turn = self.speculator.as_mut().map(|it| it.plan(&mut self.running, &mut self.seats, chunk, &mut batch));
        self.awaits_verify_step = turn == Some(StepKind::Round);
        if turn.is_some_and(|turn| turn != StepKind::Plain) {
            return self.awaits_verify_step.then_some(batch);
        }

        let unread = |index: &usize| self.running[*index].0.runnable() - self.running[*index].1.num_computed_tokens;
        let has_read_its_prompt =
            |index: &usize| self.running[*index].1.num_computed_tokens >= self.running[*index].0.prompt_length;
        let (mut replying, mut reading): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|index| has_read_its_prompt(index) && unread(index) <= 1);
        // A short prompt does not wait for a long one.
        reading.sort_by_key(unread);
        if self.stages > 1 {
            // The first stage cannot see what the last one draws. Replies go in groups, so that each stage has one.
            let group = replying.len().div_ceil(self.stages);
            replying.retain(|index| self.running[*index].0.unread == 0);
            replying.truncate(group);
        }
        for index in replying {
            self.add_span(index, 1, &mut batch);
        }
        let most_rows = (batch.step.rows.len() + chunk).min(MAX_ROWS);
        for index in reading {
            self.add_span(index, most_rows - batch.step.rows.len(), &mut batch);
        }
        Some(batch).filter(|batch| admitted || !batch.step.rows.is_empty())
    }

    fn unseat(&mut self, index: usize) -> Sequence {
        let (sequence, seat) = self.running.remove(index);
        self.speculator.iter_mut().for_each(|speculator| speculator.leave(seat.number, &sequence.tokens));
        self.seats.leave(seat, &sequence.tokens);
        sequence
    }

    /// Gives every running sequence the pages for its next token. If they run out, the youngest waits, and later goes
    /// on from what is left of its cache.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some((sequence, seat)) = self.running.get_mut(index) {
            if self.seats.grow(seat, sequence.runnable()) {
                index += 1;
            } else {
                let youngest = self.unseat(self.running.len() - 1);
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
    }

    /// Seats waiting sequences in their order, and says whether it seated any. One that lost its seat first has to
    /// learn the tokens that it drew there.
    fn admit(&mut self, batch: &mut ScheduledBatch) -> bool {
        let (already_running, mut index) = (self.running.len(), 0);
        while let Some(next) = self.waiting.get(index).filter(|next| next.unread == 0 && self.seats.has_vacancy()) {
            if self.running.iter().any(|(other, seat)| next.could_share_next_page(other, seat.num_computed_tokens)) {
                index += 1;
                continue;
            }
            let seat = self.seats.take(next.adapter(), next.reusable(), next.runnable(), &mut batch.copies);
            let Some((mut sequence, seat)) = seat.and_then(|seat| Some((self.waiting.remove(index)?, seat))) else {
                break;
            };
            sequence.cached_tokens.get_or_insert(seat.num_computed_tokens);
            batch.sampler_inits.push(sequence.sampler_init(seat.number));
            self.running.push((sequence, seat));
        }
        self.running.len() > already_running
    }

    fn add_span(&mut self, index: usize, most_rows: usize, batch: &mut ScheduledBatch) {
        let (sequence, seat) = &mut self.running[index];
        let start = seat.num_computed_tokens;
        let snapshot = sequence.next_snapshot(start).filter(|_| self.seats.slots.is_some());
        let mut end = sequence.runnable().min(start + most_rows).min(snapshot.unwrap_or(usize::MAX));
        let spare_outputs = self.max_outputs - batch.step.outputs.len();
        if !sequence.wanted_logits(&(start..end)).is_empty() {
            end = end.min(start.max(sequence.next_logits) + spare_outputs);
        }
        if end <= start || spare_outputs == 0 {
            return;
        }

        let span = batch.step.add_span(seat.number, &seat.pages, start, (start..end).map(|at| sequence.token(at)));
        [span.state_in, span.state_out] = self.seats.advance(seat, end - start);
        span.adapter = sequence.adapter();
        let first_row = span.first_row as usize;
        if snapshot == Some(end) {
            self.seats.snapshot(seat);
        }
        if let Some(&token) = sequence.tokens.get(end).filter(|_| self.speculator.is_some()) {
            batch.host_tokens.push(HostToken { seat: seat.number, position: end, token });
        }
        if let Prompt::Embeddings(values) = &sequence.request.prompt
            && start < sequence.prompt_length
        {
            let width = values.len() / sequence.prompt_length;
            let rows = values[start * width..end.min(sequence.prompt_length) * width].chunks(width);
            batch.embeddings.extend((first_row..).zip(rows.map(<[f32]>::to_vec)));
        }
        add_claim(sequence, seat.number, start..end, batch);
    }
}

/// Asks for what the caller wants of the step's last rows, which run these positions of the sequence.
fn add_claim(sequence: &mut Sequence, seat: u32, positions: std::ops::Range<usize>, batch: &mut ScheduledBatch) {
    let ScheduledBatch { step, inquiries, .. } = batch;
    let (first_output, first_inquiry, end) = (step.outputs.len(), inquiries.len(), positions.end);
    let wanted = sequence.wanted_logits(&positions);
    let row_of = |position: usize| (step.rows.len() + position - end) as u32;
    step.outputs.extend(wanted.clone().map(row_of));
    sequence.next_logits = if wanted.is_empty() { sequence.next_logits } else { wanted.end };

    // The logits at one position tell of the token at the next.
    let alternatives = sequence.request.logprobs.unwrap_or(0) as u32;
    let told_of = wanted.start + 1..(wanted.end + 1).min(sequence.prompt_length);
    let logprobs = if sequence.request.prompt_logprobs { told_of } else { 0..0 };
    for (position, output) in logprobs.clone().zip(first_output as u32..) {
        inquiries.push(Inquiry { output, token: sequence.tokens[position], draw: 0, alternatives });
    }
    let first_draw = step.draws.len();
    if sequence.draws_at(end) {
        if !wanted.contains(&(end - 1)) {
            step.outputs.push(row_of(end - 1));
        }
        batch.add_draw(sequence.draw(seat, 0), sequence.request.logprobs);
        sequence.unread += 1;
    }
    batch.sequences.push(SequenceOutputs {
        logits: if sequence.request.prompt_logits { wanted } else { 0..0 },
        first_output,
        logprobs,
        first_inquiry,
        draws: first_draw..batch.step.draws.len(),
        completes: sequence.only_reads() && end == sequence.prompt_length,
        ..SequenceOutputs::new(sequence.id)
    });
}

#[cfg(test)]
mod tests;
