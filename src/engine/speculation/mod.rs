//! Speculative decoding. In a round, a draft proposes the next few tokens of each reply, and one step of the target
//! verifies them all. This module plans rounds; like the scheduler, it works on integers.

mod drafting;
mod governor;
mod look_up;
mod own_cache;

use std::cmp::Reverse;
use std::iter::{once, repeat_n};

use drafting::Entrant;
use governor::Prospect;
pub use governor::{Governor, Pace, Verdict};
use look_up::{Guess, look_up};
use own_cache::OwnCache;

use super::seats::{Seat, Seats};
use super::sequence::Sequence;
use super::work::{Claim, Told, Work};
use crate::kernels::{Draw, MAX_ROUND_ROWS, TOKEN_FED};
use crate::layers::Gait;

/// What the next step should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Plain,
    /// A round, which starts from each sequence's last token, once those have been read back.
    Wait,
    Round,
}

pub struct Speculator {
    /// `None` for prompt look-up.
    gait: Option<Gait>,
    own_cache: Option<OwnCache>,
    context: usize,
    pub governor: Governor,
}

impl Speculator {
    /// `own_seats` are those of a draft that is a whole model.
    pub fn new(gait: Option<Gait>, own_seats: Option<Seats>, context: usize) -> Self {
        Self { gait, own_cache: own_seats.map(OwnCache::new), context, governor: Self::new_governor(gait) }
    }

    /// With the next row, a step would fall into a larger bucket.
    fn new_governor(gait: Option<Gait>) -> Governor {
        Governor::new(match gait {
            None => 7,
            Some(Gait::Chain | Gait::Model) => 3,
            Some(Gait::Block { rows, .. }) => rows as usize - 1,
        })
    }

    /// Forgets what earlier rounds have shown.
    #[cfg(any(test, feature = "cli"))]
    pub fn restart(&mut self, pinned_length: Option<usize>) {
        self.governor = Self::new_governor(self.gait);
        self.governor.pinned_length = pinned_length;
    }

    pub fn leave(&mut self, seat: u32, tokens: &[u32]) {
        self.own_cache.iter_mut().for_each(|cache| cache.leave(seat, tokens));
    }

    /// Fills in `work` if it is to be a round. `chunk` is the most rows that a draft should read at once.
    pub fn plan(&mut self, running: &mut [(Sequence, Seat)], seats: &mut Seats, chunk: usize, work: &mut Work) -> Turn {
        if running.is_empty()
            || !running.iter().all(|(sequence, seat)| seat.has_run && sequence.replies_at(seat.filled))
        {
            return Turn::Plain;
        }
        work.pace = Some(Pace { sequences: running.len(), length: 0 });
        let Some(most) = (MAX_ROUND_ROWS / running.len()).checked_sub(1).filter(|most| *most > 0) else {
            return Turn::Plain;
        };
        let (guesses, prospects): (Vec<_>, Vec<_>) =
            running.iter().map(|(sequence, _)| self.prospect(sequence, most)).unzip();
        let length = self.governor.length(&prospects);
        if length > 0 && running.iter().any(|(sequence, _)| sequence.unread > 0) {
            return Turn::Wait;
        }
        let with_room = |((sequence, seat), prospect): (&mut (Sequence, Seat), &Prospect)| {
            let length = length.min(prospect.most);
            if length > 0 && self.make_room(sequence, seat, seats, length) { length } else { 0 }
        };
        let lengths: Vec<usize> = running.iter_mut().zip(&prospects).map(with_room).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        if longest == 0 || !self.draft(&entrants(running, &lengths), seats, chunk, work) {
            return Turn::Plain;
        }
        work.pace = Some(Pace { sequences: running.len(), length: longest });
        for (((sequence, seat), length), guess) in running.iter_mut().zip(lengths).zip(guesses) {
            let proposals = (sequence.tokens.len()..).zip(guess.tokens).take(length);
            work.told.extend(proposals.map(|(position, token)| Told { seat: seat.number, position, token }));
            let claim = self.verify(sequence, seat, seats, length, work);
            work.claims.push(Claim { class: guess.matched, ..claim });
        }
        Turn::Round
    }

    fn prospect(&self, sequence: &Sequence, most: usize) -> (Guess, Prospect) {
        let guess = if self.gait.is_none() {
            look_up(&sequence.tokens, &sequence.request.end_tokens)
        } else {
            Guess::default()
        };
        let reach = match self.gait {
            None => guess.tokens.len(),
            Some(Gait::Block { rows, .. }) => rows as usize - 1,
            // Another model cannot read this one's embeddings.
            Some(Gait::Model) if !sequence.is_text() => 0,
            Some(Gait::Chain | Gait::Model) => most,
        };
        let prospect =
            Prospect { class: guess.matched, most: reach.min(most).min(sequence.tokens_left().saturating_sub(1)) };
        (guess, prospect)
    }

    fn make_room(&mut self, sequence: &Sequence, seat: &mut Seat, seats: &mut Seats, length: usize) -> bool {
        let rows = if let Some(Gait::Block { rows, .. }) = self.gait { rows as usize } else { length + 1 };
        let positions = (seat.filled + rows).min(self.context);
        seats.run_ahead(seat, positions);
        seats.grow(seat, positions)
            && self.own_cache.as_mut().is_none_or(|cache| cache.make_room(sequence, seat.number, length))
    }

    /// Adds the draft's steps. False if it has too much to read first.
    fn draft(&mut self, entrants: &[Entrant], seats: &Seats, chunk: usize, work: &mut Work) -> bool {
        work.drafting = match (self.gait, &mut self.own_cache) {
            (None, _) => Vec::new(),
            (_, Some(cache)) => match cache.catch_up(entrants, chunk.max(2 * MAX_ROUND_ROWS)) {
                Some(step) => {
                    (work.drafting, work.pace) = (vec![step], None);
                    return false;
                }
                None => cache.chain(entrants),
            },
            (Some(Gait::Block { rows, mask }), _) => {
                vec![drafting::blocks(entrants, seats, [rows as usize, self.context], mask)]
            }
            (Some(_), None) => drafting::chain(entrants, seats),
        };
        true
    }

    /// Adds the sequence's last token and its proposals to the target's step, with a draw after each.
    fn verify(
        &self,
        sequence: &mut Sequence,
        seat: &mut Seat,
        seats: &mut Seats,
        length: usize,
        work: &mut Work,
    ) -> Claim {
        let tokens = once(sequence.token(seat.filled)).chain(repeat_n(TOKEN_FED, length));
        let span = work.step.add_span(seat.number, &seat.pages, seat.filled, tokens);
        [span.state_in, span.state_out] = seats.advance(seat, length + 1);
        span.adapter = sequence.adapter();
        let (first_row, first_inquiry) = (span.first_row as usize, work.inquiries.len());
        for index in 0..=length {
            let draw = sequence.draw(seat.number, index);
            let is_weighed = index < length && self.gait.is_some() && draw.temperature > 0.0;
            let flags = draw.flags | Draw::VERIFIES | if is_weighed { Draw::WEIGHED } else { 0 };
            work.step.outputs.push((first_row + index) as u32);
            work.add_draw(Draw { flags, ..draw }, sequence.request.logprobs);
        }
        sequence.unread += length + 1;
        Claim { first_inquiry, draws: first_row..first_row + length + 1, ..Claim::new(sequence.id) }
    }
}

/// Those that get proposals, the longest first.
fn entrants<'a>(running: &'a [(Sequence, Seat)], lengths: &[usize]) -> Vec<Entrant<'a>> {
    let (mut entrants, mut first_row) = (Vec::new(), 0);
    for ((sequence, seat), &length) in running.iter().zip(lengths) {
        entrants.extend((length > 0).then_some(Entrant { sequence, seat, first_row, length }));
        first_row += length + 1;
    }
    entrants.sort_by_key(|entrant| Reverse(entrant.length));
    entrants
}
