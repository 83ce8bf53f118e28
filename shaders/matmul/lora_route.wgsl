// Routes each row to its LoRA adapter's matrices, in the form of MoE assignments, so that the expert matmuls can apply
// a different adapter to each row. A thread writes one assignment.
//
// An adapter has EXPERTS matrices: one for each expert of an MoE layer (ROUTED), one for each head, or just one.

import constants::{ADAPTERS, EXPERTS, EXPERTS_PER_TOKEN, THREADS};
import package::lib::moe_routing::Assignment;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> routed: array<Assignment>; // [rows, EXPERTS_PER_TOKEN]
@group(0) @binding(2) var<storage, read_write> assignments: array<Assignment>; // [rows, EXPERTS_PER_TOKEN]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= EXPERTS_PER_TOKEN {
        return;
    }
    var row = id.y;
    @if(OUTPUT_ROWS) { row = batch.outputs[row]; }
    var expert = id.x;
    @if(ROUTED) { expert = routed[id.y * EXPERTS_PER_TOKEN + id.x].expert; }
    let adapter = batch.spans[batch.rows[row].span].adapter;
    let matrix = select(ADAPTERS * EXPERTS, (adapter - 1) * EXPERTS + expert, adapter > 0 && expert < EXPERTS);
    assignments[id.y * EXPERTS_PER_TOKEN + id.x] = Assignment(matrix, 1.0);
}
