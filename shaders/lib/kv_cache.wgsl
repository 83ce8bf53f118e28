// The paged KV cache of one layer. The keys and the values each have the shape [pages, KV_HEADS, PAGE_TOKENS,
// HEAD_VEC4S]. They are f32 with EXACT, and otherwise f16.

import constants::{HEAD_VEC4S, KV_HEADS, WINDOW};
import package::lib::math::{pack_f16, unpack_f16};
import package::lib::step::{PAGE_TOKENS, batch, page_start, ring_page_start};

const NO_WINDOW = 0xffffffffu;

@if(EXACT) alias KvVec4 = vec4<f32>;
@if(!EXACT) alias KvVec4 = vec2<u32>;

fn encode_kv(values: vec4<f32>) -> KvVec4 {
    @if(EXACT) return values;
    @else return pack_f16(values);
}

fn decode_kv(cached: KvVec4) -> vec4<f32> {
    @if(EXACT) return cached;
    @else return unpack_f16(cached);
}

// Returns the start of a position's page, in tokens: from the sliding-window cache, or else from the block table.
fn first_token_of_page(block_table: u32, position: u32) -> u32 {
    if WINDOW != NO_WINDOW && batch.longest_ring > 0 {
        return ring_page_start(block_table, position, WINDOW);
    }
    return page_start(block_table, position);
}

// Returns the offset, in vec4s, of one KV head at one position.
fn kv_offset(block_table: u32, position: u32, kv_head: u32) -> u32 {
    let page = first_token_of_page(block_table, position);
    return (page * KV_HEADS + kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * HEAD_VEC4S;
}
