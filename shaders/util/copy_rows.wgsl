// Gathers or scatters rows into some columns of another tensor, with NORM through an RMS norm. A workgroup copies one
// row. With ZERO_AT_START, a row at position 0 becomes zeros.

import constants::{EPSILON, FIRST_COLUMN, INPUT_STRIDE, OUTPUT_STRIDE, THREADS, WIDTH};
import package::lib::reduce::{Thread, workgroup_sum};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<f32>; // [rows or sequence slots, INPUT_STRIDE]
@group(0) @binding(2) var<storage> norm_weight: array<f32>; // [WIDTH]
@group(0) @binding(3) var<storage, read_write> output: array<f32>; // [rows or sequence slots, OUTPUT_STRIDE]

// Returns the row to read and the row to write. TO_SLOTS saves each span's last row in its sequence slot, FROM_SLOTS
// loads that for every row of the span, and FROM_OUTPUTS gathers the rows that need logits.
fn rows_of(index: u32) -> vec2<u32> {
    @if(TO_SLOTS) return vec2(batch.spans[index].first_row + batch.spans[index].rows - 1,
        batch.spans[index].sequence_slot);
    @elif(FROM_SLOTS) return vec2(batch.spans[batch.rows[index].span].sequence_slot, index);
    @elif(FROM_OUTPUTS) return vec2(batch.outputs[index], index);
    @else return vec2(index);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let rows = rows_of(group.x);
    let source = rows.x * INPUT_STRIDE;
    var factor = 1.0;
    @if(NORM) {
        var squares = 0.0;
        for (var column = thread.index; column < WIDTH; column += THREADS) {
            squares += input[source + column] * input[source + column];
        }
        factor = inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
    }
    @if(ZERO_AT_START) if batch.rows[group.x].position == 0 {
        factor = 0.0;
    }
    for (var column = thread.index; column < WIDTH; column += THREADS) {
        @if(NORM) let value = input[source + column] * norm_weight[column];
        @else let value = input[source + column];
        output[rows.y * OUTPUT_STRIDE + FIRST_COLUMN + column] = value * factor;
    }
}
