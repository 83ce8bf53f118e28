// Splits each query head of MLA in two. The channels without RoPE (q_nope) go to `output`, to be absorbed into the
// latent space. The rotary channels (q_pe) go through RoPE into `queries`, after the room left for the absorbed part. A
// thread moves one vec4.

import constants::{
    ATTENTION_FACTOR, HEADS, HEAD_VEC4S, INPUT_VEC4S, LATENT_VEC4S, NOPE_VEC4S, OUTPUT_VEC4S, ROTARY_PAIRS, THREADS,
};
import package::lib::rope::rope_interleaved;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_VEC4S]
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>; // [rows, HEADS, OUTPUT_VEC4S]
@group(0) @binding(3) var<storage, read_write> queries: array<vec4<f32>>; // [rows, HEADS, HEAD_VEC4S]

const SOURCE_VEC4S = NOPE_VEC4S + ROTARY_PAIRS / 2;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= HEADS * SOURCE_VEC4S {
        return;
    }
    let head = id.y * HEADS + id.x / SOURCE_VEC4S;
    let vec4_idx = id.x % SOURCE_VEC4S;
    let channels = input[id.y * INPUT_VEC4S + id.x];
    if vec4_idx < NOPE_VEC4S {
        output[head * OUTPUT_VEC4S + vec4_idx] = channels;
    } else {
        let rotary = ATTENTION_FACTOR * rope_interleaved(vec4_idx - NOPE_VEC4S, batch.rows[id.y].position, channels);
        queries[head * HEAD_VEC4S + LATENT_VEC4S + vec4_idx - NOPE_VEC4S] = rotary;
    }
}
