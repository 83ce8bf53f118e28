// Splits each query head of MLA in two. The channels without RoPE (q_nope) go to `output`, to be absorbed into the
// latent space. The rotary channels (q_pe) go through RoPE into `queries`, after the room left for the absorbed part. A
// thread moves one vec4.

import constants::{
    AMPLITUDE, HEADS, HEAD_QUADS, INPUT_QUADS, LATENT_QUADS, OUTPUT_QUADS, PLAIN_QUADS, ROTARY_PAIRS, THREADS,
};
import package::lib::rope::rope_interleaved;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_QUADS]
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>; // [rows, HEADS, OUTPUT_QUADS]
@group(0) @binding(3) var<storage, read_write> queries: array<vec4<f32>>; // [rows, HEADS, HEAD_QUADS]

const SOURCE_VEC4S = PLAIN_QUADS + ROTARY_PAIRS / 2;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= HEADS * SOURCE_VEC4S {
        return;
    }
    let head = id.y * HEADS + id.x / SOURCE_VEC4S;
    let vec4_idx = id.x % SOURCE_VEC4S;
    let channels = input[id.y * INPUT_QUADS + id.x];
    if vec4_idx < PLAIN_QUADS {
        output[head * OUTPUT_QUADS + vec4_idx] = channels;
    } else {
        let rotary = AMPLITUDE * rope_interleaved(vec4_idx - PLAIN_QUADS, batch.rows[id.y].position, channels);
        queries[head * HEAD_QUADS + LATENT_QUADS + vec4_idx - PLAIN_QUADS] = rotary;
    }
}
