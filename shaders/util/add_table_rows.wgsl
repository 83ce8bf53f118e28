// Adds two rows of a table to each row, such as the embeddings of its position and of its token type. A thread adds one
// value.

import constants::{STRIDE, THREADS, WIDTH};

@group(0) @binding(1) var<storage> table: array<f32>; // [table rows, WIDTH]
@group(0) @binding(2) var<storage> indices: array<vec2<u32>>; // [rows]
@group(0) @binding(3) var<storage, read_write> values: array<f32>; // [rows, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < WIDTH {
        let starts = indices[id.y] * WIDTH;
        values[id.y * STRIDE + id.x] += table[starts.x + id.x] + table[starts.y + id.x];
    }
}
