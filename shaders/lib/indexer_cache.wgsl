// The indexer's cache of keys: [pages, INDEX_QUADS, PAGE_TOKENS], so that threads with neighbouring keys read together.

import constants::INDEX_QUADS;
import package::lib::step::{PAGE_TOKENS, page_start};

// A key's first quad. Its others follow at steps of PAGE_TOKENS.
fn index_key_start(page_list: u32, position: u32) -> u32 {
    return page_start(page_list, position) * INDEX_QUADS + position % PAGE_TOKENS;
}
