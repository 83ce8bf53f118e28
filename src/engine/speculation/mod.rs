//! Speculative decoding. In a round, a draft proposes the next few tokens of each reply, and one step of the target
//! verifies them all. This module plans rounds; like the scheduler, it works on integers.

mod controller;
mod draft_head;
mod draft_model;
mod ngram;

use std::cmp::Reverse;
use std::iter::{once, repeat_n};

use controller::DraftBudget;
pub use controller::{Acceptance, DraftLengthController, StepShape};
use draft_head::DraftedSequence;
use draft_model::DraftModelCache;
use ngram::{NgramMatch, look_up};

use super::batch::{HostToken, ScheduledBatch, SequenceOutputs};
use super::cache::{CacheManager, SequenceCache};
use super::sequence::Sequence;
use crate::kernels::{Draw, MAX_ROUND_ROWS, TOKEN_FED};
use crate::layers::Gait;

/// What the next step should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    Plain,
    /// A round, which starts from each sequence's last token, once those have been read back.
    Wait,
    Round,
}

pub struct Speculator {
    /// `None` for prompt look-up.
    gait: Option<Gait>,
    own_cache: Option<DraftModelCache>,
    context: usize,
    pub controller: DraftLengthController,
}

impl Speculator {
    /// `own_seats` are those of a draft that is a whole model.
    pub fn new(gait: Option<Gait>, own_seats: Option<CacheManager>, context: usize) -> Self {
        Self { gait, own_cache: own_seats.map(DraftModelCache::new), context, controller: Self::new_controller(gait) }
    }

    /// With the next row, a step would fall into a larger bucket.
    fn new_controller(gait: Option<Gait>) -> DraftLengthController {
        DraftLengthController::new(match gait {
            None => 7,
            Some(Gait::Chain | Gait::Model) => 3,
            Some(Gait::Block { rows, .. }) => rows as usize - 1,
        })
    }

    /// Forgets what earlier rounds have shown.
    #[cfg(any(test, feature = "cli"))]
    pub fn restart(&mut self, pinned_length: Option<usize>) {
        self.controller = Self::new_controller(self.gait);
        self.controller.pinned_length = pinned_length;
    }

    pub fn leave(&mut self, seat: u32, tokens: &[u32]) {
        self.own_cache.iter_mut().for_each(|cache| cache.leave(seat, tokens));
    }

    /// Fills in `work` if it is to be a round. `chunk` is the most rows that a draft should read at once.
    pub fn plan(
        &mut self,
        running: &mut [(Sequence, SequenceCache)],
        seats: &mut CacheManager,
        chunk: usize,
        batch: &mut ScheduledBatch,
    ) -> StepKind {
        if running.is_empty()
            || !running.iter().all(|(sequence, seat)| seat.has_run && sequence.replies_at(seat.num_computed_tokens))
        {
            return StepKind::Plain;
        }
        batch.shape = Some(StepShape { sequences: running.len(), length: 0 });
        let Some(most) = (MAX_ROUND_ROWS / running.len()).checked_sub(1).filter(|most| *most > 0) else {
            return StepKind::Plain;
        };
        let (guesses, prospects): (Vec<_>, Vec<_>) =
            running.iter().map(|(sequence, _)| self.prospect(sequence, most)).unzip();
        let length = self.controller.length(&prospects);
        if length > 0 && running.iter().any(|(sequence, _)| sequence.unread > 0) {
            return StepKind::Wait;
        }
        let with_room = |((sequence, seat), prospect): (&mut (Sequence, SequenceCache), &DraftBudget)| {
            let length = length.min(prospect.most);
            if length > 0 && self.make_room(sequence, seat, seats, length) { length } else { 0 }
        };
        let lengths: Vec<usize> = running.iter_mut().zip(&prospects).map(with_room).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        if longest == 0 || !self.draft(&entrants(running, &lengths), seats, chunk, batch) {
            return StepKind::Plain;
        }
        batch.shape = Some(StepShape { sequences: running.len(), length: longest });
        for (((sequence, seat), length), guess) in running.iter_mut().zip(lengths).zip(guesses) {
            let proposals = (sequence.tokens.len()..).zip(guess.tokens).take(length);
            batch.host_tokens.extend(proposals.map(|(position, token)| HostToken {
                seat: seat.number,
                position,
                token,
            }));
            let claim = self.verify(sequence, seat, seats, length, batch);
            batch.sequences.push(SequenceOutputs { class: guess.matched, ..claim });
        }
        StepKind::Round
    }

    fn prospect(&self, sequence: &Sequence, most: usize) -> (NgramMatch, DraftBudget) {
        let guess = if self.gait.is_none() {
            look_up(&sequence.tokens, &sequence.request.end_tokens)
        } else {
            NgramMatch::default()
        };
        let reach = match self.gait {
            None => guess.tokens.len(),
            Some(Gait::Block { rows, .. }) => rows as usize - 1,
            // Another model cannot read this one's embeddings.
            Some(Gait::Model) if !sequence.is_text() => 0,
            Some(Gait::Chain | Gait::Model) => most,
        };
        let prospect =
            DraftBudget { class: guess.matched, most: reach.min(most).min(sequence.tokens_left().saturating_sub(1)) };
        (guess, prospect)
    }

    fn make_room(
        &mut self,
        sequence: &Sequence,
        seat: &mut SequenceCache,
        seats: &mut CacheManager,
        length: usize,
    ) -> bool {
        let rows = if let Some(Gait::Block { rows, .. }) = self.gait { rows as usize } else { length + 1 };
        let positions = (seat.num_computed_tokens + rows).min(self.context);
        seats.run_ahead(seat, positions);
        seats.grow(seat, positions)
            && self.own_cache.as_mut().is_none_or(|cache| cache.make_room(sequence, seat.number, length))
    }

    /// Adds the draft's steps. False if it has too much to read first.
    fn draft(
        &mut self,
        entrants: &[DraftedSequence],
        seats: &CacheManager,
        chunk: usize,
        batch: &mut ScheduledBatch,
    ) -> bool {
        batch.draft_steps = match (self.gait, &mut self.own_cache) {
            (None, _) => Vec::new(),
            (_, Some(cache)) => match cache.catch_up(entrants, chunk.max(2 * MAX_ROUND_ROWS)) {
                Some(step) => {
                    (batch.draft_steps, batch.shape) = (vec![step], None);
                    return false;
                }
                None => cache.chain(entrants),
            },
            (Some(Gait::Block { rows, mask }), _) => {
                vec![draft_head::blocks(entrants, seats, [rows as usize, self.context], mask)]
            }
            (Some(_), None) => draft_head::chain(entrants, seats),
        };
        true
    }

    /// Adds the sequence's last token and its proposals to the target's step, with a draw after each.
    fn verify(
        &self,
        sequence: &mut Sequence,
        seat: &mut SequenceCache,
        seats: &mut CacheManager,
        length: usize,
        batch: &mut ScheduledBatch,
    ) -> SequenceOutputs {
        let tokens = once(sequence.token(seat.num_computed_tokens)).chain(repeat_n(TOKEN_FED, length));
        let span = batch.step.add_span(seat.number, &seat.pages, seat.num_computed_tokens, tokens);
        [span.state_in, span.state_out] = seats.advance(seat, length + 1);
        span.adapter = sequence.adapter();
        let (first_row, first_inquiry) = (span.first_row as usize, batch.inquiries.len());
        for index in 0..=length {
            let draw = sequence.draw(seat.number, index);
            let is_weighed = index < length && self.gait.is_some() && draw.temperature > 0.0;
            let flags = draw.flags | Draw::VERIFIES | if is_weighed { Draw::WEIGHED } else { 0 };
            batch.step.outputs.push((first_row + index) as u32);
            batch.add_draw(Draw { flags, ..draw }, sequence.request.logprobs);
        }
        sequence.unread += length + 1;
        SequenceOutputs { first_inquiry, draws: first_row..first_row + length + 1, ..SequenceOutputs::new(sequence.id) }
    }
}

/// Those that get proposals, the longest first.
fn entrants<'a>(running: &'a [(Sequence, SequenceCache)], lengths: &[usize]) -> Vec<DraftedSequence<'a>> {
    let (mut entrants, mut first_row) = (Vec::new(), 0);
    for ((sequence, seat), &length) in running.iter().zip(lengths) {
        entrants.extend((length > 0).then_some(DraftedSequence { sequence, seat, first_row, length }));
        first_row += length + 1;
    }
    entrants.sort_by_key(|entrant| Reverse(entrant.length));
    entrants
}
