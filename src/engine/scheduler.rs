//! Decides what each step runs, and accounts for what comes back. It works on integers and never touches the GPU.
//!
//! A step is scheduled before the one ahead of it has been read back. Steps run in order, so pages and seats can change
//! hands at once, and whatever a step did for a sequence that has ended meanwhile is ignored.

use std::collections::VecDeque;
use std::ops::Range;

use super::seats::{Seat, Seats};
use super::sequence::Sequence;
use super::{Event, FinishReason, Prompt, RequestId};
use crate::kernels::{MAX_ROWS, PAGE_TOKENS, Row, Span, Step, TOKEN_NONE};

/// A step, and what the host has to write before it runs.
#[derive(Default)]
pub struct Work {
    pub step: Step,
    /// The first row, and the `[rows, width]` values that start there.
    pub embeddings: Vec<(usize, Vec<f32>)>,
    /// For each sequence with penalties that has just been seated: its seat, prompt and reply.
    pub histories: Vec<(u32, Vec<u32>, Vec<u32>)>,
    pub claims: Vec<Claim>,
}

/// What one sequence gets from a step.
pub struct Claim {
    id: RequestId,
    /// The positions whose logits are to be reported.
    pub logits: Range<usize>,
    /// The output that has the first of them.
    pub first_output: usize,
    draw: Option<usize>,
    /// Whether the step reads the end of a prompt that has no reply.
    completes: bool,
}

pub struct Scheduler {
    /// The oldest first.
    running: Vec<(Sequence, Seat)>,
    waiting: VecDeque<Sequence>,
    seats: Seats,
    max_outputs: usize,
}

impl Scheduler {
    pub fn new(seats: Seats, max_outputs: usize) -> Self {
        Self { running: Vec::new(), waiting: VecDeque::new(), seats, max_outputs }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn remove(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|(sequence, _)| sequence.id == id) {
            let (sequence, seat) = self.running.remove(index);
            self.seats.leave(seat, &sequence.tokens);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// The next token of every reply, and then up to `chunk` rows of prompts. `None` if nothing can run yet.
    pub fn schedule(&mut self, chunk: usize) -> Option<Work> {
        let mut work = Work::default();
        work.step.longest_ring = self.seats.longest_ring();
        self.make_room();
        self.admit(&mut work);
        let is_replying = |(sequence, seat): &(Sequence, Seat)| {
            seat.filled >= sequence.prompt_length && sequence.runnable() <= seat.filled + 1
        };
        let (replying, reading): (Vec<_>, Vec<_>) =
            (0..self.running.len()).partition(|index| is_replying(&self.running[*index]));
        for index in replying {
            self.add_span(index, 1, &mut work);
        }
        let most_rows = (work.step.rows.len() + chunk).min(MAX_ROWS);
        for index in reading {
            self.add_span(index, most_rows - work.step.rows.len(), &mut work);
        }
        Some(work).filter(|work| !work.step.rows.is_empty() || !work.histories.is_empty())
    }

    /// Turns a step's results into events. Returns a request for which no token could be drawn, if there is one.
    pub fn account(
        &mut self,
        claims: &[Claim],
        drawn: &[u32],
        logits_of: impl Fn(usize) -> Vec<f32>,
        events: &mut Vec<(RequestId, Event)>,
    ) -> Option<RequestId> {
        let mut failed = None;
        for claim in claims {
            let running = self.running.iter_mut().map(|(sequence, _)| sequence);
            let Some(sequence) = running.chain(&mut self.waiting).find(|it| it.id == claim.id) else { continue };
            for (position, output) in claim.logits.clone().zip(claim.first_output..) {
                events.push((claim.id, Event::Logits { position, logits: logits_of(output) }));
            }
            let reason = match claim.draw.map(|draw| drawn[draw]) {
                Some(TOKEN_NONE) => {
                    self.remove(*failed.insert(claim.id));
                    continue;
                }
                Some(id) => {
                    events.push((claim.id, Event::Token { id }));
                    sequence.accept(id)
                }
                None => claim.completes.then_some(FinishReason::Length),
            };
            if let Some(reason) = reason {
                events.push((claim.id, Event::Finished { reason, cached_tokens: sequence.cached_tokens.unwrap_or(0) }));
                self.remove(claim.id);
            }
        }
        failed
    }

    /// Gives every running sequence the pages for its next token. If they run out, the youngest waits, to be read again.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some((sequence, seat)) = self.running.get_mut(index) {
            if self.seats.grow(seat, sequence.runnable()) {
                index += 1;
            } else if let Some((youngest, seat)) = self.running.pop() {
                self.seats.leave(seat, &youngest.tokens);
                self.waiting.push_front(youngest);
            }
        }
    }

    /// Seats waiting sequences in their order. One that lost its seat first has to learn the tokens that it drew there.
    fn admit(&mut self, work: &mut Work) {
        while let Some(next) = self.waiting.front().filter(|next| next.unread == 0)
            && let Some(seat) = self.seats.take(next.reusable(), next.runnable())
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            sequence.cached_tokens.get_or_insert(seat.filled);
            if sequence.request.sampling.has_penalties() {
                let (prompt, reply) = sequence.tokens.split_at(sequence.prompt_length);
                work.histories.push((seat.number, prompt.to_vec(), reply.to_vec()));
            }
            self.running.push((sequence, seat));
        }
    }

    fn add_span(&mut self, index: usize, most_rows: usize, work: &mut Work) {
        let (sequence, seat) = &mut self.running[index];
        let step = &mut work.step;
        let start = seat.filled;
        let bookmark = sequence.request.bookmark.filter(|bookmark| self.seats.has_fixed_state && *bookmark > start);
        let mut end = sequence.runnable().min(start + most_rows).min(bookmark.unwrap_or(usize::MAX));
        let spare_outputs = self.max_outputs - step.outputs.len();
        if !sequence.wanted_logits(&(start..end)).is_empty() {
            end = end.min(start.max(sequence.next_logits) + spare_outputs);
        }
        if end <= start || spare_outputs == 0 {
            return;
        }

        step.pages.push(seat.number);
        let (first_row, span, page_list) = (step.rows.len(), step.spans.len() as u32, step.pages.len() as u32);
        let row = |position: usize| Row { token: sequence.token(position), position: position as u32, span, page_list };
        step.rows.extend((start..end).map(row));
        step.pages.extend(&seat.pages[..end.div_ceil(PAGE_TOKENS)]);
        let [state_in, state_out] = seat.advance(end - start);
        if bookmark == Some(end) {
            seat.set_bookmark();
        }
        let (rows, position) = ((end - start) as u32, start as u32);
        step.spans.push(Span {
            first_row: first_row as u32,
            rows,
            position,
            page_list,
            seat: seat.number,
            state_in,
            state_out,
        });
        if let Prompt::Embeddings(values) = &sequence.request.prompt
            && start < sequence.prompt_length
        {
            let width = values.len() / sequence.prompt_length;
            work.embeddings.push((first_row, values[start * width..end.min(sequence.prompt_length) * width].to_vec()));
        }

        let (logits, first_output) = (sequence.wanted_logits(&(start..end)), step.outputs.len());
        step.outputs.extend(logits.clone().map(|position| (first_row + position - start) as u32));
        sequence.next_logits = if logits.is_empty() { sequence.next_logits } else { logits.end };
        let draw = sequence.draws_at(end).then(|| {
            if !logits.contains(&(end - 1)) {
                step.outputs.push(step.rows.len() as u32 - 1);
            }
            step.draws.push(sequence.next_draw(step.outputs.len() as u32 - 1, seat.number));
            step.draws.len() - 1
        });
        let completes = sequence.only_reads() && end == sequence.prompt_length;
        work.claims.push(Claim { id: sequence.id, logits, first_output, draw, completes });
    }
}

#[cfg(test)]
mod tests;
