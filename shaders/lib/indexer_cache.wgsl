// The key cache of the sparse-attention indexer. Its shape is [pages, INDEX_VEC4S, PAGE_TOKENS], so that the loads of
// threads with neighbouring keys are coalesced.

import constants::INDEX_VEC4S;
import package::lib::step::{PAGE_TOKENS, page_start};

// Returns the offset of a key's first vec4. The key's other vec4s follow at a stride of PAGE_TOKENS.
fn indexer_key_offset(block_table: u32, position: u32) -> u32 {
    return page_start(block_table, position) * INDEX_VEC4S + position % PAGE_TOKENS;
}
