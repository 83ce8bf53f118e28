// The MoE combine: the sum of the outputs of a row's experts, each times its routing weight.

import constants::{CHOSEN, EXPERTS, QUADS};
import package::lib::moe_routing::Assignment;

@group(0) @binding(10) var<storage> choices: array<Assignment>; // [rows, CHOSEN]
@group(0) @binding(11) var<storage> expert_outputs: array<vec4<f32>>; // [rows, CHOSEN, QUADS]

// Returns one vec4 of a row's sum. `skipped` is used as the output of an assignment that has no expert.
fn weighted_expert_sum(row: u32, vec4_idx: u32, skipped: vec4<f32>) -> vec4<f32> {
    var sum = vec4(0.0);
    @unroll for (var rank = 0u; rank < CHOSEN; rank++) {
        let assignment = row * CHOSEN + rank;
        let computed = expert_outputs[assignment * QUADS + vec4_idx];
        sum += choices[assignment].weight * select(skipped, computed, choices[assignment].expert < EXPERTS);
    }
    return sum;
}
