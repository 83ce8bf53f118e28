// The MoE combine: the weighted sum of each row's experts, plus the shared expert's output with SHARED. It stores the
// sum or, with ADD, adds it to the residual. With SHARED_GATE, the shared expert is weighted by the sigmoid of a logit.
// With SKIPPED, a row that skips the experts has another tensor's row as their output. A thread computes one vec4.

import constants::{GATE_COLUMN, GATE_STRIDE, THREADS, VEC4S};
import package::lib::math::sigmoid;
import package::lib::moe_sum::weighted_expert_sum;

@group(0) @binding(1) var<storage, read_write> output: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(2) var<storage> shared_output: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(3) var<storage> gate_logits: array<f32>; // [rows, GATE_STRIDE]
@group(0) @binding(4) var<storage> skipped: array<vec4<f32>>; // [rows, VEC4S]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < VEC4S {
        @if(SKIPPED) var sum = weighted_expert_sum(id.y, id.x, skipped[id.y * VEC4S + id.x]);
        @else var sum = weighted_expert_sum(id.y, id.x, vec4(0.0));
        @if(SHARED) {
            @if(SHARED_GATE) let weight = sigmoid(gate_logits[id.y * GATE_STRIDE + GATE_COLUMN]);
            @else let weight = 1.0;
            sum += weight * shared_output[id.y * VEC4S + id.x];
        }
        @if(ADD) {
            sum += output[id.y * VEC4S + id.x];
        }
        output[id.y * VEC4S + id.x] = sum;
    }
}
