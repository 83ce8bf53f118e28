// Makes each row's adapter look like a choice of experts. An adapter has a matrix for each of EXPERTS, which are those
// that a router chose from, or the heads, or just one. A thread makes one choice.

import constants::{ADAPTERS, CHOSEN, EXPERTS, THREADS};
import package::lib::moe_routing::Choice;
import package::lib::step::batch;

@group(0) @binding(1) var<storage> routed: array<Choice>; // [rows, CHOSEN]
@group(0) @binding(2) var<storage, read_write> choices: array<Choice>; // [rows, CHOSEN]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= CHOSEN {
        return;
    }
    var row = id.y;
    @if(OUTPUT_ROWS) { row = batch.outputs[row]; }
    var expert = id.x;
    @if(ROUTED) { expert = routed[id.y * CHOSEN + id.x].expert; }
    let adapter = batch.spans[batch.rows[row].span].adapter;
    let chosen = select(ADAPTERS * EXPERTS, (adapter - 1) * EXPERTS + expert, adapter > 0 && expert < EXPERTS);
    choices[id.y * CHOSEN + id.x] = Choice(chosen, 1.0);
}
