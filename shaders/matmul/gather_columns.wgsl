// Puts the columns of a matmul's input into the order that its matrix has them in. A thread copies one value.

import constants::{STRIDE, THREADS, WIDTH};

@group(0) @binding(1) var<storage> order: array<u32>; // [WIDTH]: the input's column for each of the output's
@group(0) @binding(2) var<storage> input: array<f32>; // [rows, STRIDE]
@group(0) @binding(3) var<storage, read_write> output: array<f32>; // [rows, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < WIDTH {
        output[id.y * STRIDE + id.x] = input[id.y * STRIDE + order[id.x]];
    }
}
