// Puts the columns of a matmul's input into the order that its matrix has them in. A thread copies one value. A column
// that the input lacks becomes zero.

import constants::{INPUT_STRIDE, OUTPUT_STRIDE, THREADS, WIDTH};

@group(0) @binding(1) var<storage> order: array<u32>; // [WIDTH]: the input's column for each of the output's
@group(0) @binding(2) var<storage> input: array<f32>; // [rows, INPUT_STRIDE]
@group(0) @binding(3) var<storage, read_write> output: array<f32>; // [rows, OUTPUT_STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < WIDTH {
        let column = order[id.x];
        let value = input[id.y * INPUT_STRIDE + min(column, INPUT_STRIDE - 1)];
        output[id.y * OUTPUT_STRIDE + id.x] = select(0.0, value, column < INPUT_STRIDE);
    }
}
