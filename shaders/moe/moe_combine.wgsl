// The MoE combine: the weighted sum of each row's experts, plus the shared expert's output with SHARED. It stores the
// sum or, with ADD, adds it to the residual. A thread computes one vec4.

import constants::{THREADS, VEC4S};
import package::lib::moe_sum::weighted_expert_sum;

@group(0) @binding(1) var<storage, read_write> output: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(2) var<storage> shared_output: array<vec4<f32>>; // [rows, VEC4S]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < VEC4S {
        var sum = weighted_expert_sum(id.y, id.x, vec4(0.0));
        @if(SHARED) {
            sum += shared_output[id.y * VEC4S + id.x];
        }
        @if(ADD) {
            sum += output[id.y * VEC4S + id.x];
        }
        output[id.y * VEC4S + id.x] = sum;
    }
}
