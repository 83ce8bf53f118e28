// Normalises a row's latent vectors. The keys' goes to the cache, followed by the rotary key; the queries', if they
// have one, goes on to their projection. A workgroup has one row.

import constants::{
    AMPLITUDE, EPSILON, FIRST_LATENT_QUAD, INPUT_QUADS, LATENT_QUADS, OUTPUT_QUADS, RANK_QUADS, ROTARY_PAIRS, THREADS, HEAD_QUADS,
};
import package::lib::kv_cache::{Cached, cached_head, to_cached};
import package::lib::reduce::{Thread, workgroup_sum};
import package::lib::rope::turned_neighbours;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_QUADS]
@group(0) @binding(2) var<storage> latent_gain: array<vec4<f32>>; // [LATENT_QUADS]
@group(0) @binding(3) var<storage> query_gain: array<vec4<f32>>; // [RANK_QUADS]
@group(0) @binding(4) var<storage, read_write> keys: array<Cached>;
@group(0) @binding(5) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_QUADS]

fn norm_factor(thread: Thread, first: u32, quads: u32) -> f32 {
    var squares = 0.0;
    for (var quad = first + thread.index; quad < first + quads; quad += THREADS) {
        squares += dot(input[quad], input[quad]);
    }
    return inverseSqrt(workgroup_sum(thread, squares) / f32(4 * quads) + EPSILON);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let row = batch.rows[id.x];
    let latent = id.x * INPUT_QUADS + FIRST_LATENT_QUAD;
    let factor = norm_factor(thread, latent, LATENT_QUADS);
    for (var quad = thread.index; quad < HEAD_QUADS; quad += THREADS) {
        var channels = vec4(0.0);
        if quad < LATENT_QUADS {
            channels = input[latent + quad] * factor * latent_gain[quad];
        } else if quad < LATENT_QUADS + ROTARY_PAIRS / 2 {
            channels = AMPLITUDE * turned_neighbours(quad - LATENT_QUADS, row.position, input[latent + quad]);
        }
        keys[cached_head(row.page_list, row.position, 0) + quad] = to_cached(channels);
    }
    @if(QUERY_RANK) {
        let query_factor = norm_factor(thread, id.x * INPUT_QUADS, RANK_QUADS);
        for (var quad = thread.index; quad < RANK_QUADS; quad += THREADS) {
            output[id.x * OUTPUT_QUADS + quad] = input[id.x * INPUT_QUADS + quad] * query_factor * query_gain[quad];
        }
    }
}
