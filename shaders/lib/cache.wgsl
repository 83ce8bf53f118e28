// The paged keys and values of one layer: each [pages, KV_HEADS, PAGE_TOKENS, HEAD_QUADS], in f32 or f16.

import constants::{HEAD_QUADS, KV_HEADS};
import package::lib::maths::{from_halves, to_halves};
import package::lib::step::{PAGE_TOKENS, page_start};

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

// The index of the first quad of a head at a position.
fn cached_head(page_list: u32, position: u32, kv_head: u32) -> u32 {
    return (page_start(page_list, position) * KV_HEADS + kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_QUADS;
}
