// Stores to the KV cache, one vec4 at a time. `offset` is where a head starts.

import constants::{HEAD_VEC4S, THREADS};
import package::lib::kv_cache::{KvElement, KvVec4, encode_kv, kv_scale_offset};
import package::lib::math::max_of;
import package::lib::quantize::{BLOCK_VEC4S, MIN_ABSMAX, int8_scale};

@group(0) @binding(5) var<storage, read_write> keys: array<KvElement>; // [pages, KV_HEADS, PAGE_TOKENS, KV_PITCH]
@group(0) @binding(6) var<storage, read_write> values: array<KvElement>; // shaped as the keys

// Values saturate here, because the kernel on cooperative matrices decodes them to f16.
const MAX_Q8_VALUE = 64000.0;

var<workgroup> sh_kv_absmax: array<f32, THREADS>;

// Encodes one vec4 of a head. Every thread must call this, and neighbouring threads must hold the vec4s of one block.
@if(KV_Q8)
fn encode_in_block(thread: u32, vec4_idx: u32, channels: vec4<f32>) -> KvVec4 {
    let bounded = clamp(channels, vec4(-MAX_Q8_VALUE), vec4(MAX_Q8_VALUE));
    workgroupBarrier();
    sh_kv_absmax[thread] = max_of(abs(bounded));
    workgroupBarrier();
    var absmax = MIN_ABSMAX;
    @unroll for (var other = 0u; other < BLOCK_VEC4S; other++) {
        let other_vec4 = min(vec4_idx / BLOCK_VEC4S * BLOCK_VEC4S + other, HEAD_VEC4S - 1);
        absmax = max(absmax, sh_kv_absmax[thread + other_vec4 - vec4_idx]);
    }
    let bytes = vec4<u32>(bounded * (127.0 / absmax) + 128.5);
    return vec2(bytes.x | (bytes.z << 8) | (bytes.y << 16) | (bytes.w << 24), bitcast<u32>(int8_scale(absmax)));
}

@if(!KV_Q8)
fn encode_in_block(thread: u32, vec4_idx: u32, channels: vec4<f32>) -> KvVec4 {
    return encode_kv(channels);
}

fn store_key(offset: u32, vec4_idx: u32, encoded: KvVec4) {
    @if(KV_Q8) keys[offset + vec4_idx] = encoded.x;
    @else keys[offset + vec4_idx] = encoded;
    @if(KV_Q8) if vec4_idx % BLOCK_VEC4S == 0 {
        keys[offset + kv_scale_offset(vec4_idx)] = encoded.y;
    }
}

fn store_value(offset: u32, vec4_idx: u32, encoded: KvVec4) {
    @if(KV_Q8) values[offset + vec4_idx] = encoded.x;
    @else values[offset + vec4_idx] = encoded;
    @if(KV_Q8) if vec4_idx % BLOCK_VEC4S == 0 {
        values[offset + kv_scale_offset(vec4_idx)] = encoded.y;
    }
}
