// Copies rows, through a norm if there is one, into some of the columns of another tensor. A workgroup has one row.

import constants::{EPSILON, FIRST_COLUMN, INPUT_STRIDE, OUTPUT_STRIDE, THREADS, WIDTH};
import package::lib::reduce::{Thread, workgroup_sum};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<f32>; // [rows or seats, INPUT_STRIDE]
@group(0) @binding(2) var<storage> gain: array<f32>; // [WIDTH]
@group(0) @binding(3) var<storage, read_write> output: array<f32>; // [rows or seats, OUTPUT_STRIDE]

// The row to read, and the row to write.
fn rows_of(index: u32) -> vec2<u32> {
    @if(TO_SEATS) return vec2(batch.spans[index].first_row + batch.spans[index].rows - 1, batch.spans[index].seat);
    @elif(FROM_SEATS) return vec2(batch.spans[batch.rows[index].span].seat, index);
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
    @if(BLANK_START) if batch.rows[group.x].position == 0 {
        factor = 0.0;
    }
    for (var column = thread.index; column < WIDTH; column += THREADS) {
        @if(NORM) let value = input[source + column] * gain[column];
        @else let value = input[source + column];
        output[rows.y * OUTPUT_STRIDE + FIRST_COLUMN + column] = value * factor;
    }
}
