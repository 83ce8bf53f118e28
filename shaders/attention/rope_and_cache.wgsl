// Takes the heads out of a fused projection: normalises and turns queries and keys, and writes keys and values to the
// cache. A thread makes one quad.

import constants::{
    AMPLITUDE, EPSILON, FIRST_QUAD, FIRST_VALUE_QUAD, HEAD_QUADS, HEADS, INPUT_QUADS, KV_HEADS, QUERY_QUADS,
    ROTARY_PAIRS, THREADS, VALUE_INPUT_QUADS,
};
import package::lib::kv_cache::{Cached, cached_head, to_cached};
import package::lib::rope::{partner, turned};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_QUADS]; from FIRST_QUAD: queries, keys
@group(0) @binding(2) var<storage> value_input: array<vec4<f32>>; // [rows, VALUE_INPUT_QUADS]; from FIRST_VALUE_QUAD
@group(0) @binding(3) var<storage> gains: array<f32>; // [2, head size]: of queries, of keys
@group(0) @binding(4) var<storage, read_write> queries: array<vec4<f32>>; // [rows, QUERY_QUADS]
@group(0) @binding(5) var<storage, read_write> keys: array<Cached>;
@group(0) @binding(6) var<storage, read_write> values: array<Cached>;

fn gained(source: u32, head: u32, channel: u32) -> f32 {
    let value = input[source + channel / 4][channel % 4];
    @if(NORM) return value * gains[select(4 * HEAD_QUADS, 0, head < HEADS) + channel];
    @else return value;
}

fn encoded(source: u32, head: u32, quad: u32, position: u32) -> vec4<f32> {
    var result: vec4<f32>;
    @unroll for (var lane = 0u; lane < 4; lane++) {
        let channel = 4 * quad + lane;
        result[lane] = gained(source, head, channel);
        @if(ROTARY) if channel < 2 * ROTARY_PAIRS {
            result[lane] = AMPLITUDE * turned(channel, position, result[lane], gained(source, head, partner(channel)));
        }
    }
    @if(NORM) {
        var squares = 0.0;
        for (var other = source; other < source + HEAD_QUADS; other++) {
            squares += dot(input[other], input[other]);
        }
        result *= inverseSqrt(squares / f32(4 * HEAD_QUADS) + EPSILON);
    }
    return result;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = batch.rows[id.y];
    let head = id.x / HEAD_QUADS;
    let quad = id.x % HEAD_QUADS;
    if head < HEADS + KV_HEADS {
        let result = encoded(id.y * INPUT_QUADS + FIRST_QUAD + head * HEAD_QUADS, head, quad, row.position);
        if head < HEADS {
            queries[id.y * QUERY_QUADS + id.x] = result;
        } else {
            keys[cached_head(row.page_list, row.position, head - HEADS) + quad] = to_cached(result);
        }
    } else if head < HEADS + 2 * KV_HEADS {
        let kv_head = head - HEADS - KV_HEADS;
        let channels = value_input[id.y * VALUE_INPUT_QUADS + FIRST_VALUE_QUAD + kv_head * HEAD_QUADS + quad];
        values[cached_head(row.page_list, row.position, kv_head) + quad] = to_cached(channels);
    }
}
