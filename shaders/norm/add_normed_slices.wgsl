// Adds the RMS norm of each slice of WIDTH columns to the same slice of the output, with a factor on either side. A
// workgroup handles one slice of one row.

import constants::{EPSILON, INPUT_FACTOR, OUTPUT_FACTOR, STRIDE, THREADS, WIDTH};
import package::lib::reduce::{Thread, workgroup_sum};

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, STRIDE]
@group(0) @binding(2) var<storage> norm_weight: array<f32>; // [WIDTH]
@group(0) @binding(3) var<storage, read_write> output: array<f32>; // [rows, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let start = group.y * STRIDE + group.x * WIDTH;
    var squares = 0.0;
    for (var column = thread.index; column < WIDTH; column += THREADS) {
        squares += input[start + column] * input[start + column];
    }
    let factor = INPUT_FACTOR * inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
    for (var column = thread.index; column < WIDTH; column += THREADS) {
        let normed = factor * input[start + column] * norm_weight[column];
        output[start + column] = normed + OUTPUT_FACTOR * output[start + column];
    }
}
