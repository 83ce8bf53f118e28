//! Decides what each step runs, and accounts for what comes back. It works on integers and never touches the GPU.
//!
//! A step is scheduled before the one ahead of it has been read back. Steps run in order, so pages and seats can change
//! hands at once, and whatever a step did for a sequence that has ended meanwhile is ignored.

use std::collections::VecDeque;
use std::mem::take;

use super::seats::{Seat, Seats};
use super::sequence::Sequence;
use super::work::{Claim, Results, Work};
use super::{Event, FinishReason, Prompt, RequestId};
use crate::kernels::{Inquiry, MAX_ROWS, PAGE_TOKENS, Row, Span, TOKEN_FED};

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
}

pub struct Scheduler {
    /// The oldest first.
    running: Vec<(Sequence, Seat)>,
    waiting: VecDeque<Sequence>,
    seats: Seats,
    max_outputs: usize,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(seats: Seats, max_outputs: usize) -> Self {
        Self { running: Vec::new(), waiting: VecDeque::new(), seats, max_outputs, preemptions: 0 }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let Some(index) = self.running.iter().position(|(sequence, _)| sequence.id == id) else {
            return self.waiting.remove(self.waiting.iter().position(|sequence| sequence.id == id)?);
        };
        let (sequence, seat) = self.running.remove(index);
        self.seats.leave(seat, &sequence.tokens);
        Some(sequence)
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn occupancy(&self) -> Occupancy {
        let Seats { pages, slots, .. } = &self.seats;
        Occupancy {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages: pages.count(),
            pages_in_use: pages.count() - pages.obtainable(&[]),
            slots_in_use: slots.as_ref().map_or(0, |slots| slots.in_use()),
            snapshots: slots.as_ref().map_or(0, |slots| slots.snapshot_count()),
            preemptions: self.preemptions,
        }
    }

    /// The next token of every reply, and then up to `chunk` rows of prompts. `None` if nothing can run yet.
    pub fn schedule(&mut self, chunk: usize) -> Option<Work> {
        let mut work = Work::default();
        work.step.longest_ring = self.seats.rings.as_ref().map_or(0, |rings| rings.longest());
        for (sequence, seat) in &mut self.running {
            self.seats.publish(seat, &sequence.tokens);
        }
        self.make_room();
        let admitted = self.admit(&mut work);

        let unread = |index: &usize| self.running[*index].0.runnable() - self.running[*index].1.filled;
        let has_read_its_prompt = |index: &usize| self.running[*index].1.filled >= self.running[*index].0.prompt_length;
        let (replying, mut reading): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|index| has_read_its_prompt(index) && unread(index) <= 1);
        // A short prompt does not wait for a long one.
        reading.sort_by_key(unread);
        for index in replying {
            self.add_span(index, 1, &mut work);
        }
        let most_rows = (work.step.rows.len() + chunk).min(MAX_ROWS);
        for index in reading {
            self.add_span(index, most_rows - work.step.rows.len(), &mut work);
        }
        Some(work).filter(|work| admitted || !work.step.rows.is_empty())
    }

    /// For each draw under a grammar: its seat, and a bit for each token that it may take. All earlier steps must have
    /// been accounted for.
    pub fn masks(&mut self, claims: &[Claim], events: &mut Vec<(RequestId, Event)>) -> Vec<(u32, Vec<u32>)> {
        let mut masks = Vec::new();
        for &Claim { id, .. } in claims.iter().filter(|claim| claim.draw.is_some()) {
            let Some((sequence, seat)) = self.running.iter_mut().find(|(it, _)| it.id == id) else { continue };
            match sequence.matcher.as_mut().map(|matcher| matcher.mask()).transpose() {
                Ok(mask) => masks.extend(mask.map(|mask| (seat.number, mask))),
                Err(error) => {
                    events.push((id, Event::Failed { message: error.to_string() }));
                    self.remove(id);
                }
            }
        }
        masks
    }

    /// Turns a step's results into events.
    pub fn account(&mut self, mut results: Results, events: &mut Vec<(RequestId, Event)>) {
        for claim in results.claims {
            let running = self.running.iter_mut().map(|(sequence, _)| sequence);
            let Some(sequence) = running.chain(&mut self.waiting).find(|it| it.id == claim.id) else { continue };
            let mut report = |event| events.push((claim.id, event));
            for (position, output) in claim.logits.zip(claim.first_output..) {
                report(Event::Logits { position, logits: take(&mut results.logits[output]) });
            }
            let mut answers = results.logprobs[claim.first_inquiry..].iter_mut().map(take);
            for (position, logprobs) in claim.logprobs.zip(&mut answers) {
                report(Event::PromptLogprobs { position, logprobs });
            }
            let outcome = match claim.draw.map(|draw| results.drawn[draw]) {
                Some(id) => sequence.accept(id).inspect(|_| {
                    report(Event::Token { id, logprobs: sequence.request.logprobs.and_then(|_| answers.next()) });
                }),
                None => Ok(claim.completes.then_some(FinishReason::Length)),
            };
            report(match outcome {
                Ok(None) => continue,
                Ok(Some(reason)) => Event::Finished { reason, cached_tokens: sequence.cached_tokens.unwrap_or(0) },
                Err(error) => Event::Failed { message: error.to_string() },
            });
            self.remove(claim.id);
        }
    }

    /// Gives every running sequence the pages for its next token. If they run out, the youngest waits, and later goes
    /// on from what is left of its cache.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some((sequence, seat)) = self.running.get_mut(index) {
            if self.seats.grow(seat, sequence.runnable()) {
                index += 1;
            } else if let Some((youngest, seat)) = self.running.pop() {
                self.seats.leave(seat, &youngest.tokens);
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
    }

    /// Seats waiting sequences in their order, and says whether it seated any. One that lost its seat first has to
    /// learn the tokens that it drew there.
    fn admit(&mut self, work: &mut Work) -> bool {
        let (already_running, mut index) = (self.running.len(), 0);
        while let Some(next) = self.waiting.get(index).filter(|next| next.unread == 0 && self.seats.has_vacancy()) {
            if self.running.iter().any(|(other, seat)| next.could_share_next_page(other, seat.filled)) {
                index += 1;
                continue;
            }
            let seat = self.seats.take(next.adapter(), next.reusable(), next.runnable(), &mut work.copies);
            let Some((mut sequence, seat)) = seat.and_then(|seat| Some((self.waiting.remove(index)?, seat))) else {
                break;
            };
            sequence.cached_tokens.get_or_insert(seat.filled);
            work.seatings.push(sequence.seating(seat.number));
            self.running.push((sequence, seat));
        }
        self.running.len() > already_running
    }

    fn add_span(&mut self, index: usize, most_rows: usize, work: &mut Work) {
        let (sequence, seat) = &mut self.running[index];
        let start = seat.filled;
        let snapshot = sequence.next_snapshot(start).filter(|_| self.seats.slots.is_some());
        let mut end = sequence.runnable().min(start + most_rows).min(snapshot.unwrap_or(usize::MAX));
        let spare_outputs = self.max_outputs - work.step.outputs.len();
        if !sequence.wanted_logits(&(start..end)).is_empty() {
            end = end.min(start.max(sequence.next_logits) + spare_outputs);
        }
        if end <= start || spare_outputs == 0 {
            return;
        }

        let step = &mut work.step;
        step.pages.push(seat.number);
        let (first_row, span, page_list) = (step.rows.len(), step.spans.len() as u32, step.pages.len() as u32);
        let row = |position: usize| Row { token: sequence.token(position), position: position as u32, span, page_list };
        step.rows.extend((start..end).map(row));
        step.pages.extend(&seat.pages[..end.div_ceil(PAGE_TOKENS)]);
        let [state_in, state_out] = self.seats.advance(seat, end - start);
        if snapshot == Some(end) {
            self.seats.snapshot(seat);
        }
        step.spans.push(Span {
            first_row: first_row as u32,
            rows: (end - start) as u32,
            position: start as u32,
            page_list,
            seat: seat.number,
            state_in,
            state_out,
            adapter: sequence.adapter(),
        });
        if let Prompt::Embeddings(values) = &sequence.request.prompt
            && start < sequence.prompt_length
        {
            let width = values.len() / sequence.prompt_length;
            work.embeddings.push((first_row, values[start * width..end.min(sequence.prompt_length) * width].to_vec()));
        }
        add_claim(sequence, seat.number, start..end, work);
    }
}

/// Asks for what the caller wants of the step's last rows, which run these positions of the sequence.
fn add_claim(sequence: &mut Sequence, seat: u32, positions: std::ops::Range<usize>, work: &mut Work) {
    let Work { step, inquiries, claims, .. } = work;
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
        inquiries.push(Inquiry { output, token: sequence.tokens[position], seat, alternatives });
    }
    let draw = sequence.draws_at(end).then(|| {
        if !wanted.contains(&(end - 1)) {
            step.outputs.push(row_of(end - 1));
        }
        let output = step.outputs.len() as u32 - 1;
        inquiries.extend(sequence.request.logprobs.map(|_| Inquiry { output, token: TOKEN_FED, seat, alternatives }));
        step.draws.push(sequence.next_draw(output, seat));
        step.draws.len() - 1
    });
    let logits = if sequence.request.prompt_logits { wanted } else { 0..0 };
    let completes = sequence.only_reads() && end == sequence.prompt_length;
    claims.push(Claim { id: sequence.id, logits, first_output, logprobs, first_inquiry, draw, completes });
}

#[cfg(test)]
mod tests;
