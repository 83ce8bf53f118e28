// RoPE and the key cache write of the sparse-attention indexer. It rotates the indexer's queries, and applies a
// LayerNorm and RoPE to its key, which it caches. A thread computes one vec4; the key counts as one more head.

import constants::{
    ATTENTION_FACTOR, FIRST_KEY_VEC4, FIRST_QUERY_VEC4, INDEX_HEADS, INDEX_VEC4S, KEY_INPUT_VEC4S, OUTPUT_VEC4S,
    QUERY_INPUT_VEC4S, ROTARY_PAIRS, THREADS,
};
import package::lib::indexer_cache::indexer_key_offset;
import package::lib::kv_cache::{KvVec4, encode_kv};
import package::lib::math::sum_of;
import package::lib::rope::{rope, rope_interleaved, rope_partner};
import package::lib::step::{PAGE_TOKENS, batch};

@group(0) @binding(1) var<storage> query_input: array<vec4<f32>>; // [rows, QUERY_INPUT_VEC4S]
@group(0) @binding(2) var<storage> key_input: array<vec4<f32>>; // [rows, KEY_INPUT_VEC4S]
@group(0) @binding(3) var<storage> table: array<vec4<f32>>; // [2, INDEX_VEC4S]: the key norm's weight and bias
@group(0) @binding(4) var<storage, read_write> queries: array<vec4<f32>>; // [rows, OUTPUT_VEC4S]
@group(0) @binding(5) var<storage, read_write> keys: array<KvVec4>; // [pages, INDEX_VEC4S, PAGE_TOKENS]

const EPSILON = 1e-6;

// Returns the key's mean and the reciprocal of its standard deviation.
fn key_statistics(row: u32) -> vec2<f32> {
    let first = row * KEY_INPUT_VEC4S + FIRST_KEY_VEC4;
    var mean = 0.0;
    for (var vec4_idx = 0u; vec4_idx < INDEX_VEC4S; vec4_idx++) {
        mean += sum_of(key_input[first + vec4_idx]) / f32(4 * INDEX_VEC4S);
    }
    var squares = 0.0;
    for (var vec4_idx = 0u; vec4_idx < INDEX_VEC4S; vec4_idx++) {
        squares += dot(key_input[first + vec4_idx] - mean, key_input[first + vec4_idx] - mean);
    }
    return vec2(mean, inverseSqrt(squares / f32(4 * INDEX_VEC4S) + EPSILON));
}

fn before_rope(row: u32, head: u32, vec4_idx: u32, statistics: vec2<f32>) -> vec4<f32> {
    if head < INDEX_HEADS {
        return query_input[row * QUERY_INPUT_VEC4S + FIRST_QUERY_VEC4 + head * INDEX_VEC4S + vec4_idx];
    }
    let normed = (key_input[row * KEY_INPUT_VEC4S + FIRST_KEY_VEC4 + vec4_idx] - statistics.x) * statistics.y;
    return normed * table[vec4_idx] + table[INDEX_VEC4S + vec4_idx];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = batch.rows[id.y];
    let head = id.x / INDEX_VEC4S;
    let vec4_idx = id.x % INDEX_VEC4S;
    if head > INDEX_HEADS {
        return;
    }
    var statistics = vec2(0.0);
    if head == INDEX_HEADS {
        statistics = key_statistics(id.y);
    }
    var channels = before_rope(id.y, head, vec4_idx, statistics);
    if vec4_idx < ROTARY_PAIRS / 2 {
        @if(INTERLEAVED) channels = rope_interleaved(vec4_idx, row.position, channels);
        @else @unroll for (var lane = 0u; lane < 4; lane++) {
            let other = rope_partner(4 * vec4_idx + lane);
            channels[lane] = rope(4 * vec4_idx + lane, row.position, channels[lane],
                before_rope(id.y, head, other / 4, statistics)[other % 4]);
        }
        channels *= ATTENTION_FACTOR;
    }
    if head < INDEX_HEADS {
        queries[id.y * OUTPUT_VEC4S + id.x] = channels;
    } else {
        keys[indexer_key_offset(row.block_table, row.position) + vec4_idx * PAGE_TOKENS] = encode_kv(channels);
    }
}
