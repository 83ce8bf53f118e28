//! The steps of a draft that is a whole model. It has pages and slots of its own, and reads a sequence only when it is
//! to propose, so that it costs nothing while it is not used.

use std::collections::HashMap;
use std::iter::once;

use super::draft_head::DraftedSequence;
use crate::engine::batch::DraftStep;
use crate::engine::cache::{CacheManager, Copies, SequenceCache};
use crate::engine::sequence::Sequence;
use crate::kernels::{Step, TOKEN_FED};

pub struct DraftModelCache {
    seats: CacheManager,
    /// By the sequence's seat in the target.
    taken: HashMap<u32, SequenceCache>,
    /// What seats that have just been taken start from.
    copies: Copies,
}

impl DraftModelCache {
    pub fn new(seats: CacheManager) -> Self {
        Self { seats, taken: HashMap::new(), copies: Copies::default() }
    }

    /// Finds room for the sequence and for all but the last of `length` proposals. False if there is none.
    pub fn make_room(&mut self, sequence: &Sequence, target_seat: u32, length: usize) -> bool {
        let positions = sequence.tokens.len() + length - 1;
        if let Some(seat) = self.taken.get_mut(&target_seat) {
            return self.seats.grow(seat, positions);
        }
        let seat = self.seats.take(0, sequence.reusable(), positions, &mut self.copies);
        seat.map(|seat| self.taken.insert(target_seat, seat)).is_some()
    }

    pub fn leave(&mut self, target_seat: u32, tokens: &[u32]) {
        if let Some(seat) = self.taken.remove(&target_seat) {
            self.seats.leave(seat, tokens);
        }
    }

    /// If the draft has more than `most_rows` to read before it can propose: a step that reads so many.
    pub fn catch_up(&mut self, entrants: &[DraftedSequence], most_rows: usize) -> Option<DraftStep> {
        let unread = |entrant: &DraftedSequence| {
            entrant.sequence.tokens.len() - self.taken[&entrant.seat.number].num_computed_tokens
        };
        if entrants.iter().map(unread).sum::<usize>() <= most_rows {
            return None;
        }
        let mut step = self.seats.empty_step();
        for entrant in entrants {
            let end = self.taken[&entrant.seat.number].num_computed_tokens + most_rows - step.rows.len();
            self.read(entrant, end.min(entrant.anchor()), &mut step);
        }
        Some(DraftStep { step, copies: std::mem::take(&mut self.copies) })
    }

    /// The first step reads what is new. The later ones are forgotten afterwards, so they keep to slots that are lent.
    pub fn chain(&mut self, entrants: &[DraftedSequence]) -> Vec<DraftStep> {
        let longest = entrants.iter().map(|entrant| entrant.length).max().unwrap_or(0);
        let mut steps: Vec<Step> = (0..longest).map(|_| self.seats.empty_step()).collect();
        let mut lent = Vec::new();
        for entrant in entrants {
            let known = entrant.sequence.tokens.len();
            let mut state = self.read(entrant, known, &mut steps[0]);
            let (seat, slots) = (&self.taken[&entrant.seat.number], self.seats.lend_slots());
            self.seats.run_ahead(seat, known + entrant.length - 1);
            for (index, step) in steps[..entrant.length].iter_mut().enumerate() {
                if index > 0 {
                    let span = step.add_span(seat.number, &seat.pages, known + index - 1, once(TOKEN_FED));
                    (span.seat, span.state_in, span.state_out) = (entrant.seat.number, state, slots[index % 2]);
                    state = span.state_out;
                }
                entrant.propose(index, step, step.rows.len() - 1);
            }
            lent.push(slots);
        }
        lent.into_iter().for_each(|slots| self.seats.return_slots(slots));
        steps.into_iter().map(|step| DraftStep { step, copies: std::mem::take(&mut self.copies) }).collect()
    }

    /// Adds the rows up to `end`, and gives the slot that has the state there.
    fn read(&mut self, entrant: &DraftedSequence, end: usize, step: &mut Step) -> u32 {
        let Some(seat) = self.taken.get_mut(&entrant.seat.number).filter(|seat| seat.num_computed_tokens < end) else {
            return 0;
        };
        let (start, tokens) = (seat.num_computed_tokens, &entrant.sequence.tokens);
        let span = step.add_span(seat.number, &seat.pages, start, tokens[start..end].iter().copied());
        // Rings go by the draft's own seat, which the page list has, and proposed tokens by the target's.
        span.seat = entrant.seat.number;
        [span.state_in, span.state_out] = self.seats.advance(seat, end - start);
        self.seats.publish(seat, tokens);
        span.state_out
    }
}
