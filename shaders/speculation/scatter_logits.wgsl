// Scatters a draft's logits from its reduced vocabulary into the target's (EAGLE's d2t map). A thread writes one
// token's logit for one row.

import constants::{INPUT_STRIDE, OUTPUT_STRIDE, THREADS, VOCABULARY};
import package::lib::grid::unfold_group;

@group(0) @binding(1) var<storage> input: array<f32>; // [logit rows, INPUT_STRIDE]
@group(0) @binding(2) var<storage> sources: array<f32>; // [VOCABULARY]: a column of the input, or −1 for none
@group(0) @binding(3) var<storage, read_write> output: array<f32>; // [logit rows, OUTPUT_STRIDE]

// This logit is too low for any bias to raise it, and stays finite at any temperature.
const EXCLUDED = -1e6;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = unfold_group(folded);
    let id = vec2(group.x * THREADS + thread, group.y);
    if id.x < VOCABULARY {
        let source = sources[id.x];
        output[id.y * OUTPUT_STRIDE + id.x] =
            select(EXCLUDED, input[id.y * INPUT_STRIDE + u32(max(source, 0.0))], source >= 0.0);
    }
}
