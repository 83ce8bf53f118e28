// The KV cache write of multi-head latent attention (MLA). It applies an RMS norm to a row's KV latent and caches it,
// followed by the rotary key after RoPE. With QUERY_RANK it also normalises the query latent, for its up projection. A
// workgroup handles one row.

import constants::{
    AMPLITUDE, EPSILON, FIRST_LATENT_QUAD, HEAD_QUADS, INPUT_QUADS, LATENT_QUADS, OUTPUT_QUADS, RANK_QUADS,
    ROTARY_PAIRS, THREADS,
};
import package::lib::kv_cache::{KvVec4, encode_kv, kv_offset};
import package::lib::reduce::{Thread, workgroup_sum};
import package::lib::rope::rope_interleaved;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_QUADS]
@group(0) @binding(2) var<storage> latent_gain: array<vec4<f32>>; // [LATENT_QUADS]
@group(0) @binding(3) var<storage> query_gain: array<vec4<f32>>; // [RANK_QUADS]
@group(0) @binding(4) var<storage, read_write> keys: array<KvVec4>; // [pages, PAGE_TOKENS, HEAD_QUADS]
@group(0) @binding(5) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_QUADS]

fn norm_factor(thread: Thread, first: u32, vec4s: u32) -> f32 {
    var squares = 0.0;
    for (var vec4_idx = first + thread.index; vec4_idx < first + vec4s; vec4_idx += THREADS) {
        squares += dot(input[vec4_idx], input[vec4_idx]);
    }
    return inverseSqrt(workgroup_sum(thread, squares) / f32(4 * vec4s) + EPSILON);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let row = batch.rows[id.x];
    let latent = id.x * INPUT_QUADS + FIRST_LATENT_QUAD;
    let factor = norm_factor(thread, latent, LATENT_QUADS);
    for (var vec4_idx = thread.index; vec4_idx < HEAD_QUADS; vec4_idx += THREADS) {
        var channels = vec4(0.0);
        if vec4_idx < LATENT_QUADS {
            channels = input[latent + vec4_idx] * factor * latent_gain[vec4_idx];
        } else if vec4_idx < LATENT_QUADS + ROTARY_PAIRS / 2 {
            channels = AMPLITUDE * rope_interleaved(vec4_idx - LATENT_QUADS, row.position, input[latent + vec4_idx]);
        }
        keys[kv_offset(row.page_list, row.position, 0) + vec4_idx] = encode_kv(channels);
    }
    @if(QUERY_RANK) {
        let query_factor = norm_factor(thread, id.x * INPUT_QUADS, RANK_QUADS);
        for (var vec4_idx = thread.index; vec4_idx < RANK_QUADS; vec4_idx += THREADS) {
            output[id.x * OUTPUT_QUADS + vec4_idx] =
                input[id.x * INPUT_QUADS + vec4_idx] * query_factor * query_gain[vec4_idx];
        }
    }
}
