//! The steps of drafts that keep their cache in the target's pages.

use std::iter::{once, repeat};

use crate::engine::batch::DraftStep;
use crate::engine::cache::{CacheManager, SequenceCache};
use crate::engine::sequence::Sequence;
use crate::kernels::{Draw, MAX_ROUND_ROWS, Step, TOKEN_FED};

/// A proposal must not share its noise with the draw that verifies it.
const SEED_SALT: u32 = 0x9e37_79b9;

/// A sequence that gets proposals.
pub struct DraftedSequence<'a> {
    pub sequence: &'a Sequence,
    pub seat: &'a SequenceCache,
    /// That of its span in the step that verifies them.
    pub first_row: usize,
    pub length: usize,
}

impl DraftedSequence<'_> {
    /// The position of its last token.
    pub fn anchor(&self) -> usize {
        self.sequence.tokens.len() - 1
    }

    /// Draws one of its proposals from a row of `step`.
    pub fn propose(&self, index: usize, step: &mut Step, row: usize) {
        let draw = self.sequence.draw(self.seat.number, index);
        let weighed = if draw.temperature > 0.0 { Draw::WEIGHED } else { 0 };
        step.draws.push(Draw {
            output: step.outputs.len() as u32,
            slot: (MAX_ROUND_ROWS + self.first_row + index) as u32,
            seed: [draw.seed[0], draw.seed[1] ^ SEED_SALT],
            flags: draw.flags & !Draw::MASKED | Draw::PROPOSES | weighed,
            ..draw
        });
        step.outputs.push(row as u32);
    }
}

/// The longest entrants come first, so that each has the same row in all its steps.
pub fn chain(entrants: &[DraftedSequence], seats: &CacheManager) -> Vec<DraftStep> {
    let link = |index: usize| {
        let mut step = seats.empty_step();
        for (row, entrant) in entrants.iter().take_while(|entrant| entrant.length > index).enumerate() {
            let (SequenceCache { number, pages, .. }, start) = (entrant.seat, entrant.anchor() - 1);
            step.add_span(*number, pages, start + index, once(TOKEN_FED)).horizon = start as u32;
            entrant.propose(index, &mut step, row);
        }
        DraftStep { step, ..DraftStep::default() }
    };
    (0..entrants.first().map_or(0, |longest| longest.length)).map(link).collect()
}

/// Each block is `rows` long unless the context ends sooner.
pub fn blocks(entrants: &[DraftedSequence], seats: &CacheManager, [rows, context]: [usize; 2], mask: u32) -> DraftStep {
    let mut step = seats.empty_step();
    for entrant in entrants {
        let (anchor, first_row) = (entrant.anchor(), step.rows.len());
        let tokens = once(entrant.sequence.tokens[anchor]).chain(repeat(mask)).take(rows.min(context - anchor));
        let span = step.add_span(entrant.seat.number, &entrant.seat.pages, anchor, tokens);
        span.horizon = span.position + span.rows - 1;
        (0..entrant.length).for_each(|index| entrant.propose(index, &mut step, first_row + 1 + index));
    }
    DraftStep { step, ..DraftStep::default() }
}
