// The weighted sum of a row's experts.

import constants::{CHOSEN, EXPERTS, QUADS};
import package::lib::moe_routing::Choice;

@group(0) @binding(10) var<storage> choices: array<Choice>; // [rows, CHOSEN]
@group(0) @binding(11) var<storage> expert_outputs: array<vec4<f32>>; // [rows, CHOSEN, QUADS]

// `skipped` stands for the output of a choice that has no expert.
fn mixture(row: u32, quad: u32, skipped: vec4<f32>) -> vec4<f32> {
    var sum = vec4(0.0);
    @unroll for (var place = 0u; place < CHOSEN; place++) {
        let choice = row * CHOSEN + place;
        let computed = expert_outputs[choice * QUADS + quad];
        sum += choices[choice].weight * select(skipped, computed, choices[choice].expert < EXPERTS);
    }
    return sum;
}
