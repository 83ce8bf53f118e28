// The KV cache write of multi-head latent attention (MLA). It applies an RMS norm to a row's KV latent and caches it,
// followed by the rotary key after RoPE. With QUERY_RANK it also normalises the query latent, for its up projection. A
// workgroup handles one row.

import constants::{
    ATTENTION_FACTOR, EPSILON, FIRST_LATENT_VEC4, HEAD_VEC4S, INPUT_VEC4S, LATENT_VEC4S, OUTPUT_VEC4S, RANK_VEC4S,
    ROTARY_PAIRS, THREADS,
};
import package::lib::kv_cache::kv_offset;
import package::lib::kv_write::{encode_in_block, store_key};
import package::lib::reduce::{Thread, workgroup_sum};
import package::lib::rope::rope_interleaved;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_VEC4S]
@group(0) @binding(2) var<storage> kv_norm_weight: array<vec4<f32>>; // [LATENT_VEC4S]
@group(0) @binding(3) var<storage> q_norm_weight: array<vec4<f32>>; // [RANK_VEC4S]
@group(0) @binding(4) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_VEC4S]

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
    let latent = id.x * INPUT_VEC4S + FIRST_LATENT_VEC4;
    let factor = norm_factor(thread, latent, LATENT_VEC4S);
    for (var first = 0u; first < HEAD_VEC4S; first += THREADS) {
        let vec4_idx = first + thread.index;
        var channels = vec4(0.0);
        if vec4_idx < LATENT_VEC4S {
            channels = input[latent + vec4_idx] * factor * kv_norm_weight[vec4_idx];
        } else if vec4_idx < LATENT_VEC4S + ROTARY_PAIRS / 2 {
            channels =
                ATTENTION_FACTOR * rope_interleaved(vec4_idx - LATENT_VEC4S, row.position, input[latent + vec4_idx]);
        }
        let encoded = encode_in_block(thread.index, vec4_idx % HEAD_VEC4S, channels);
        if vec4_idx < HEAD_VEC4S {
            store_key(kv_offset(row.block_table, row.position, 0), vec4_idx, encoded);
        }
    }
    @if(QUERY_RANK) {
        let query_factor = norm_factor(thread, id.x * INPUT_VEC4S, RANK_VEC4S);
        for (var vec4_idx = thread.index; vec4_idx < RANK_VEC4S; vec4_idx += THREADS) {
            output[id.x * OUTPUT_VEC4S + vec4_idx] =
                input[id.x * INPUT_VEC4S + vec4_idx] * query_factor * q_norm_weight[vec4_idx];
        }
    }
}
