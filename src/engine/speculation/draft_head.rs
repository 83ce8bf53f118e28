//! The steps of draft heads, which read the target's hidden states and keep their KV cache in the target's pages.

use std::iter::{once, repeat};

use super::drafted::DraftedSequence;
use crate::engine::batch::DraftStep;
use crate::engine::cache::{CacheManager, Copies};
use crate::kernels::{Step, TOKEN_PLACEHOLDER};

/// One step for each draft token, as EAGLE3 and MTP heads need. The longest drafts must come first, so that a sequence
/// has the same row in all its steps.
pub fn autoregressive_steps(drafted: &[DraftedSequence], cache: &CacheManager) -> Vec<DraftStep> {
    let longest = drafted.first().map_or(0, |longest| longest.length);
    let mut steps = Vec::new();
    for index in 0..longest {
        let mut step = cache.empty_step();
        for (row, drafted) in drafted.iter().take_while(|drafted| drafted.length > index).enumerate() {
            // The head pairs the hidden state at a position with the next token, so it runs one position behind.
            let start = drafted.last_position() - 1;
            let span = drafted.cache.add_span(&mut step, start + index, once(TOKEN_PLACEHOLDER));
            span.non_causal_limit = start as u32;
            drafted.sample_draft_token(index, &mut step, row);
        }
        steps.push(in_target_cache(step, if index == 0 { drafted } else { &[] }));
    }
    steps
}

/// One step that drafts all tokens at once, as DFlash2 does. A sequence's block is its last token followed by
/// `mask_token`s, and is `block_rows` long unless the context ends sooner.
pub fn block_step(
    drafted: &[DraftedSequence],
    cache: &CacheManager,
    block_rows: usize,
    mask_token: u32,
    context: usize,
) -> DraftStep {
    let mut step = cache.empty_step();
    for drafted in drafted {
        let start = drafted.last_position();
        let first_row = step.rows.len();
        let rows = block_rows.min(context - start);
        let tokens = once(drafted.sequence.tokens[start]).chain(repeat(mask_token)).take(rows);
        let span = drafted.cache.add_span(&mut step, start, tokens);
        span.non_causal_limit = span.position + span.rows - 1;
        for index in 0..drafted.length {
            drafted.sample_draft_token(index, &mut step, first_row + 1 + index);
        }
    }
    in_target_cache(step, drafted)
}

/// A head copies no pages, since the target's copies cover the head's part of each. But it runs before the target's
/// step, so it needs the new entries of the block tables too.
fn in_target_cache(step: Step, drafted: &[DraftedSequence]) -> DraftStep {
    let tables = drafted.iter().filter_map(|drafted| drafted.cache.new_table_entries()).collect();
    DraftStep { step, copies: Copies { tables, ..Copies::default() } }
}
