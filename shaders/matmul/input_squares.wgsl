// Adds the squares of a matmul's inputs to a sum for each column, for calibration. With EXPERTS each expert has sums of
// its own, over the rows that were routed to it. With OUTPUT_ROWS the input has the rows that need logits.
//
// A thread has one vec4 of one expert's sums, and goes through all rows, so that the sums have a fixed order.

import constants::{ASSIGNMENTS_PER_INPUT, EXPERTS_PER_TOKEN, THREADS, VEC4S};
@if(EXPERTS) import package::lib::moe_routing::Assignment;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(2) var<storage, read_write> sums: array<vec4<f32>>; // [experts, VEC4S]
@group(0) @binding(3) var<storage, read_write> counts: array<u32>; // [experts]
@if(EXPERTS) @group(0) @binding(4) var<storage> assignments: array<Assignment>; // [rows, EXPERTS_PER_TOKEN]

fn row_count() -> u32 {
    @if(OUTPUT_ROWS) return batch.output_count;
    @else return batch.row_count;
}

fn expert_of(assignment: u32) -> u32 {
    @if(EXPERTS) return assignments[assignment].expert;
    @else return 0;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let expert = id.y;
    if id.x >= VEC4S {
        return;
    }
    var sum = vec4(0.0);
    var count = 0u;
    for (var assignment = 0u; assignment < row_count() * EXPERTS_PER_TOKEN; assignment++) {
        if expert_of(assignment) == expert {
            let values = input[assignment / ASSIGNMENTS_PER_INPUT * VEC4S + id.x];
            sum += values * values;
            count++;
        }
    }
    sums[expert * VEC4S + id.x] += sum;
    if id.x == 0 {
        counts[expert] += count;
    }
}
