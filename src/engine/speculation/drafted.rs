//! A sequence that gets draft tokens in the next verify step.

use std::cmp::Reverse;

use crate::engine::cache::SequenceCache;
use crate::engine::sequence::{RunningSequence, Sequence};
use crate::kernels::{SampleParams, Step};

/// Changes the seed for draft tokens, which must not share their noise with the samples that verify them.
const SEED_SALT: u32 = 0x9e37_79b9;

pub struct DraftedSequence<'a> {
    pub sequence: &'a Sequence,
    /// The sequence's part of the target's cache.
    pub cache: &'a SequenceCache,
    /// The first row of its span in the verify step.
    first_row: usize,
    /// The number of its draft tokens.
    pub length: usize,
}

impl<'a> DraftedSequence<'a> {
    /// Lists the sequences whose draft length is not 0.
    pub fn longest_first(running: &'a [&mut RunningSequence], lengths: &[usize]) -> Vec<Self> {
        let mut drafted = Vec::new();
        let mut first_row = 0;
        for (running, &length) in running.iter().zip(lengths) {
            let RunningSequence { sequence, cache } = &**running;
            if length > 0 {
                drafted.push(Self { sequence, cache, first_row, length });
            }
            first_row += length + 1;
        }
        drafted.sort_by_key(|drafted| Reverse(drafted.length));
        drafted
    }

    /// The position of the last token before the draft tokens.
    pub fn last_position(&self) -> usize {
        self.sequence.tokens.len() - 1
    }

    /// Samples the draft token number `index` from a row of the draft's `step`.
    pub fn sample_draft_token(&self, index: usize, step: &mut Step, row: usize) {
        let mut params = self.sequence.sample_params(self.cache, index);
        params.output = step.outputs.len() as u32;
        params.score_row = (2 * (self.first_row + index) + 1) as u32;
        params.seed[1] ^= SEED_SALT;
        // A grammar constrains only the samples that verify.
        params.flags &= !SampleParams::MASKED;
        params.flags |= SampleParams::PROPOSES;
        if params.temperature > 0.0 {
            params.flags |= SampleParams::WEIGHED;
        }
        step.samples.push(params);
        step.outputs.push(row as u32);
    }
}
