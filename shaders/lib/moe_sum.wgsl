// The MoE combine: the sum of the outputs of a row's experts, each times its routing weight. With SOME_EXPERTS,
// only those from FIRST_COMBINED on count, since other devices have the rest.

import constants::{EXPERTS, EXPERTS_PER_TOKEN, VEC4S};
@if(SOME_EXPERTS) import constants::{COMBINED_EXPERTS, FIRST_COMBINED};
import package::lib::moe_routing::Assignment;

@group(0) @binding(10) var<storage> assignments: array<Assignment>; // [rows, EXPERTS_PER_TOKEN]
@group(0) @binding(11) var<storage> expert_outputs: array<vec4<f32>>; // [rows, EXPERTS_PER_TOKEN, VEC4S]

// Returns one vec4 of a row's sum. `skipped` is used as the output of an assignment that has no expert.
fn weighted_expert_sum(row: u32, vec4_idx: u32, skipped: vec4<f32>) -> vec4<f32> {
    var sum = vec4(0.0);
    @unroll for (var rank = 0u; rank < EXPERTS_PER_TOKEN; rank++) {
        let assignment = row * EXPERTS_PER_TOKEN + rank;
        var computed = expert_outputs[assignment * VEC4S + vec4_idx];
        @if(SOME_EXPERTS) {
            computed = select(vec4(0.0), computed, assignments[assignment].expert - FIRST_COMBINED < COMBINED_EXPERTS);
        }
        sum += assignments[assignment].weight * select(skipped, computed, assignments[assignment].expert < EXPERTS);
    }
    return sum;
}
