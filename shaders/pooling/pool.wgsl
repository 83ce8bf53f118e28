// Reduces the rows of each span to one: by a sum, by a sum with the weights 1, 2, 3, … (WEIGHTED), or by the maximum
// (MAX). A thread reduces one column of one span. A span that continues a text goes on from the last step's result.

import constants::{STRIDE, THREADS, WIDTH};
import package::lib::math::NEG_INF;
import package::lib::pooling::params;
import package::lib::step::batch;

@group(0) @binding(2) var<storage> input: array<f32>; // [rows, STRIDE]
@group(0) @binding(3) var<storage, read_write> output: array<f32>; // [spans, STRIDE]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= WIDTH {
        return;
    }
    let span = batch.spans[id.y];
    let own = params[id.y];
    @if(MAX) var result = NEG_INF;
    @else var result = 0.0;
    if span.position > 0 {
        result = output[id.y * STRIDE + id.x];
    }
    let end = min(span.position + span.rows, own.last_position + 1);
    for (var position = max(span.position, own.first_position); position < end; position++) {
        let value = input[(span.first_row + position - span.position) * STRIDE + id.x];
        @if(MAX) result = max(result, value);
        @elif(WEIGHTED) result += own.scale * f32(position + 1) * value;
        @else result += own.scale * value;
    }
    output[id.y * STRIDE + id.x] = result;
}
