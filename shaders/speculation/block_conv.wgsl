// The dynamic causal convolution of a block draft (DFlash), along the rows of a span. Each row has its own
// coefficients: a base for each channel, plus a delta for each group of channels. The convolution does not reach before
// the span's first row. A thread computes one value.

import constants::{CONV_KERNEL, DELTA_STRIDE, GROUP_SIZE, SIDE, STRIDE, THREADS, WIDTH};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, STRIDE]
@group(0) @binding(2) var<storage> base: array<f32>; // [2 sides, CONV_KERNEL, WIDTH]
@group(0) @binding(3) var<storage> deltas: array<f32>; // [rows, DELTA_STRIDE]: [2 sides, CONV_KERNEL, groups]
@group(0) @binding(4) var<storage, read_write> output: array<f32>; // [rows, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= WIDTH {
        return;
    }
    let rows_before = id.y - batch.spans[batch.rows[id.y].span].first_row;
    @if(ADD) var sum = output[id.y * STRIDE + id.x];
    @else var sum = 0.0;
    for (var k = 0u; k <= min(rows_before, CONV_KERNEL - 1); k++) {
        let offset = (SIDE * CONV_KERNEL + k) * WIDTH + id.x;
        sum += (base[offset] + deltas[id.y * DELTA_STRIDE + offset / GROUP_SIZE]) * input[(id.y - k) * STRIDE + id.x];
    }
    output[id.y * STRIDE + id.x] = sum;
}
