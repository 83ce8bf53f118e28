// Takes latent attention's queries apart. A head's plain channels go on to be absorbed into the latent space; its rotary
// ones are turned and put after the place of the result. A thread moves one quad.

import constants::{AMPLITUDE, HEAD_QUADS, HEADS, INPUT_QUADS, LATENT_QUADS, OUTPUT_QUADS, PLAIN_QUADS, ROTARY_PAIRS, THREADS};
import package::lib::rope::turned_neighbours;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_QUADS]
@group(0) @binding(2) var<storage, read_write> output: array<vec4<f32>>; // [rows, HEADS, OUTPUT_QUADS]
@group(0) @binding(3) var<storage, read_write> queries: array<vec4<f32>>; // [rows, HEADS, HEAD_QUADS]

const SOURCE_QUADS = PLAIN_QUADS + ROTARY_PAIRS / 2;

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= HEADS * SOURCE_QUADS {
        return;
    }
    let head = id.y * HEADS + id.x / SOURCE_QUADS;
    let quad = id.x % SOURCE_QUADS;
    let channels = input[id.y * INPUT_QUADS + id.x];
    if quad < PLAIN_QUADS {
        output[head * OUTPUT_QUADS + quad] = channels;
    } else {
        let rotary = AMPLITUDE * turned_neighbours(quad - PLAIN_QUADS, batch.rows[id.y].position, channels);
        queries[head * HEAD_QUADS + LATENT_QUADS + quad - PLAIN_QUADS] = rotary;
    }
}
