// The paged KV cache of one layer. The keys and the values each have the shape [pages, KV_HEADS, PAGE_TOKENS,
// KV_PITCH]. An element is one vec4 of a head: in f32 with KV_F32, in 8 bits with KV_Q8, and otherwise in f16.
//
// With KV_Q8, a head's elements are followed by an f32 scale for each block of 32 values. A value is its byte minus 128,
// times its scale. A word has its bytes in the order `xzyw`, in which they take the fewest instructions to decode.

import constants::{HEAD_VEC4S, KV_HEADS, KV_PITCH, WINDOW};
import package::lib::math::{pack_f16, unpack_f16};
import package::lib::quantize::BLOCK_VEC4S;
import package::lib::step::{PAGE_TOKENS, batch, page_start, ring_page_start};

const NO_WINDOW = 0xffffffffu;

@if(KV_F32) alias KvElement = vec4<f32>;
@if(KV_Q8) alias KvElement = u32;
@if(!KV_F32 && !KV_Q8) alias KvElement = vec2<u32>;

// One vec4 as a thread holds it. With KV_Q8, that is the element and the bits of its scale.
@if(KV_F32) alias KvVec4 = vec4<f32>;
@if(!KV_F32) alias KvVec4 = vec2<u32>;

// Returns the place of a vec4's scale, counted from the start of its head.
fn kv_scale_offset(vec4_idx: u32) -> u32 {
    return HEAD_VEC4S + vec4_idx / BLOCK_VEC4S;
}

// Turns the bytes of a word into four f16 values, which are each byte plus 1024. Converting integers is slower.
fn bytes_as_f16(word: u32) -> vec2<u32> {
    return (vec2(word, word >> 8) & vec2(0x00ff00ffu)) | vec2(0x64006400u);
}

// Encodes one vec4 of a cache in f32 or f16.
fn encode_kv(values: vec4<f32>) -> KvVec4 {
    @if(KV_F32) return values;
    @else return pack_f16(values);
}

fn decode_kv(cached: KvVec4) -> vec4<f32> {
    @if(KV_F32) return cached;
    @elif(KV_Q8) return unpack_f16(bytes_as_f16(cached.x)) * bitcast<f32>(cached.y) - 1152.0 * bitcast<f32>(cached.y);
    @else return unpack_f16(cached);
}

// Returns the start of a position's page, in tokens: from the sliding-window cache, or else from the block table.
fn first_token_of_page(block_table: u32, position: u32) -> u32 {
    if WINDOW != NO_WINDOW && batch.longest_ring > 0 {
        return ring_page_start(block_table, position, WINDOW);
    }
    return page_start(block_table, position);
}

// Returns the offset, in elements, of one KV head at one position.
fn kv_offset(block_table: u32, position: u32, kv_head: u32) -> u32 {
    let page = first_token_of_page(block_table, position);
    return (page * KV_HEADS + kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * KV_PITCH;
}
