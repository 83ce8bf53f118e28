// Loads from the KV cache, one vec4 at a time. `offset` is where a head starts, and `decode_kv` takes the result.

import package::lib::kv_cache::{KvElement, KvVec4, kv_scale_offset};

@group(0) @binding(2) var<storage> keys: array<KvElement>; // [pages, KV_HEADS, PAGE_TOKENS, KV_PITCH]
@group(0) @binding(3) var<storage> values: array<KvElement>; // shaped as the keys

fn load_key(offset: u32, vec4_idx: u32) -> KvVec4 {
    @if(KV_Q8) return vec2(keys[offset + vec4_idx], keys[offset + kv_scale_offset(vec4_idx)]);
    @else return keys[offset + vec4_idx];
}

fn load_value(offset: u32, vec4_idx: u32) -> KvVec4 {
    @if(KV_Q8) return vec2(values[offset + vec4_idx], values[offset + kv_scale_offset(vec4_idx)]);
    @else return values[offset + vec4_idx];
}
