// A convolution along the rows of a span, in which each row has coefficients of its own: a base for each channel, plus
// a change for each group of channels. Nothing reaches before the span's first row. A thread makes one value.

import constants::{CHANGE_STRIDE, GROUP_SIZE, SIDE, STRIDE, TAPS, THREADS, WIDTH};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, STRIDE]
@group(0) @binding(2) var<storage> base: array<f32>; // [2 sides, TAPS, WIDTH]
@group(0) @binding(3) var<storage> changes: array<f32>; // [rows, CHANGE_STRIDE]: [2 sides, TAPS, groups]
@group(0) @binding(4) var<storage, read_write> output: array<f32>; // [rows, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= WIDTH {
        return;
    }
    let rows_before = id.y - batch.spans[batch.rows[id.y].span].first_row;
    @if(ADD) var sum = output[id.y * STRIDE + id.x];
    @else var sum = 0.0;
    for (var tap = 0u; tap <= min(rows_before, TAPS - 1); tap++) {
        let place = (SIDE * TAPS + tap) * WIDTH + id.x;
        sum += (base[place] + changes[id.y * CHANGE_STRIDE + place / GROUP_SIZE]) * input[(id.y - tap) * STRIDE + id.x];
    }
    output[id.y * STRIDE + id.x] = sum;
}
