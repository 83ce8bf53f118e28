// Turns the indexer's queries, and normalises, turns and caches its key. A thread makes one quad; the key counts as one
// more head.

import constants::{
    AMPLITUDE, FIRST_KEY_QUAD, FIRST_QUERY_QUAD, INDEX_HEADS, INDEX_QUADS, KEY_INPUT_QUADS, OUTPUT_QUADS, QUERY_INPUT_QUADS,
    ROTARY_PAIRS, THREADS,
};
import package::lib::kv_cache::{Cached, to_cached};
import package::lib::indexer_cache::index_key_start;
import package::lib::math::sum_of;
import package::lib::rope::{partner, turned, turned_neighbours};
import package::lib::step::{PAGE_TOKENS, batch};

@group(0) @binding(1) var<storage> query_input: array<vec4<f32>>; // [rows, QUERY_INPUT_QUADS]
@group(0) @binding(2) var<storage> key_input: array<vec4<f32>>; // [rows, KEY_INPUT_QUADS]
@group(0) @binding(3) var<storage> table: array<vec4<f32>>; // [2, INDEX_QUADS]: the key norm's gain and bias
@group(0) @binding(4) var<storage, read_write> queries: array<vec4<f32>>; // [rows, OUTPUT_QUADS]
@group(0) @binding(5) var<storage, read_write> keys: array<Cached>;

const EPSILON = 1e-6;

// The key's mean, and the reciprocal of its spread.
fn key_statistics(row: u32) -> vec2<f32> {
    let first = row * KEY_INPUT_QUADS + FIRST_KEY_QUAD;
    var mean = 0.0;
    for (var quad = 0u; quad < INDEX_QUADS; quad++) {
        mean += sum_of(key_input[first + quad]) / f32(4 * INDEX_QUADS);
    }
    var squares = 0.0;
    for (var quad = 0u; quad < INDEX_QUADS; quad++) {
        squares += dot(key_input[first + quad] - mean, key_input[first + quad] - mean);
    }
    return vec2(mean, inverseSqrt(squares / f32(4 * INDEX_QUADS) + EPSILON));
}

fn unturned(row: u32, head: u32, quad: u32, statistics: vec2<f32>) -> vec4<f32> {
    if head < INDEX_HEADS {
        return query_input[row * QUERY_INPUT_QUADS + FIRST_QUERY_QUAD + head * INDEX_QUADS + quad];
    }
    let normed = (key_input[row * KEY_INPUT_QUADS + FIRST_KEY_QUAD + quad] - statistics.x) * statistics.y;
    return normed * table[quad] + table[INDEX_QUADS + quad];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = batch.rows[id.y];
    let head = id.x / INDEX_QUADS;
    let quad = id.x % INDEX_QUADS;
    if head > INDEX_HEADS {
        return;
    }
    var statistics = vec2(0.0);
    if head == INDEX_HEADS {
        statistics = key_statistics(id.y);
    }
    var channels = unturned(id.y, head, quad, statistics);
    if quad < ROTARY_PAIRS / 2 {
        @if(NEIGHBOURS_TURN) channels = turned_neighbours(quad, row.position, channels);
        @else @unroll for (var lane = 0u; lane < 4; lane++) {
            let other = partner(4 * quad + lane);
            channels[lane] = turned(4 * quad + lane, row.position, channels[lane], unturned(id.y, head, other / 4, statistics)[other % 4]);
        }
        channels *= AMPLITUDE;
    }
    if head < INDEX_HEADS {
        queries[id.y * OUTPUT_QUADS + id.x] = channels;
    } else {
        keys[index_key_start(row.page_list, row.position) + quad * PAGE_TOKENS] = to_cached(channels);
    }
}
