// The paged keys and values of one layer: each [pages, KV_HEADS, PAGE_TOKENS, HEAD_QUADS], in f32 or f16.

import constants::{HEAD_QUADS, KV_HEADS, WINDOW};
import package::lib::math::{from_halves, to_halves};
import package::lib::step::{PAGE_TOKENS, batch, page_start, ring_page_start};

const NO_WINDOW = 0xffffffffu;

@if(EXACT) alias Cached = vec4<f32>;
@if(!EXACT) alias Cached = vec2<u32>;

fn to_cached(values: vec4<f32>) -> Cached {
    @if(EXACT) return values;
    @else return to_halves(values);
}

fn from_cached(cached: Cached) -> vec4<f32> {
    @if(EXACT) return cached;
    @else return from_halves(cached);
}

fn first_token_of_page(page_list: u32, position: u32) -> u32 {
    if WINDOW != NO_WINDOW && batch.longest_ring > 0 {
        return ring_page_start(page_list, position, WINDOW);
    }
    return page_start(page_list, position);
}

// The index of the first quad of a head at a position.
fn cached_head(page_list: u32, position: u32, kv_head: u32) -> u32 {
    let page = first_token_of_page(page_list, position);
    return (page * KV_HEADS + kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_QUADS;
}
