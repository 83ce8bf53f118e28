// LayerNorm, in place. A workgroup handles one row. The variance is summed around the mean, in a second pass, because an
// encoder's activations can have a mean that is far larger than their spread.

import constants::{EPSILON, STRIDE, THREADS, WIDTH};
import package::lib::reduce::{Thread, workgroup_sum};

@group(0) @binding(1) var<storage> weight_and_bias: array<f32>; // [2, WIDTH]
@group(0) @binding(2) var<storage, read_write> values: array<f32>; // [rows, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let start = group.x * STRIDE;
    var sum = 0.0;
    for (var column = thread.index; column < WIDTH; column += THREADS) {
        sum += values[start + column];
    }
    let mean = workgroup_sum(thread, sum) / f32(WIDTH);
    var squares = 0.0;
    for (var column = thread.index; column < WIDTH; column += THREADS) {
        let deviation = values[start + column] - mean;
        squares += deviation * deviation;
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
    for (var column = thread.index; column < WIDTH; column += THREADS) {
        let normed = (values[start + column] - mean) * factor;
        values[start + column] = normed * weight_and_bias[column] + weight_and_bias[WIDTH + column];
    }
}
