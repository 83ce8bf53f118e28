// The gated RMS norm after a recurrence, normalised in groups of channels. A workgroup handles one group of one row.
//
// Mamba-2 has output = weight ⊙ rms_norm(output ⊙ silu(z)). With NORM_BEFORE_GATE, as in Gated DeltaNet, it is
// weight ⊙ rms_norm(output) ⊙ silu(z). With SHARED_WEIGHT, all groups have the one weight at WEIGHT_OFFSET.

import constants::{EPSILON, GROUP_VEC4S, INPUT_STRIDE, OUTPUT_STRIDE, THREADS};
@if(SHARED_WEIGHT) import constants::WEIGHT_OFFSET;
import package::lib::int8_output::store_int8;
import package::lib::math::silu;
import package::lib::reduce::{Thread, workgroup_sum};
import package::lib::step::prefill_row;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_STRIDE / 4], starting with the gate z
@group(0) @binding(2) var<storage> norm_weight: array<vec4<f32>>; // [groups, GROUP_VEC4S]
@group(0) @binding(3) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_STRIDE / 4], in place

const ITERS = (GROUP_VEC4S + THREADS - 1) / THREADS;

fn load_gate(row: u32, vec4_idx: u32) -> vec4<f32> {
    let gate = input[row * (INPUT_STRIDE / 4) + vec4_idx];
    return vec4(silu(gate.x), silu(gate.y), silu(gate.z), silu(gate.w));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    @if(PREFILL_ONLY) let row = prefill_row(id.y);
    @else let row = id.y;
    var own: array<vec4<f32>, ITERS>;
    var squares = 0.0;
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let within = iter * THREADS + thread.index;
        let vec4_idx = id.x * GROUP_VEC4S + min(within, GROUP_VEC4S - 1);
        let values = output[row * (OUTPUT_STRIDE / 4) + vec4_idx];
        let gated = values * load_gate(row, vec4_idx);
        @if(NORM_BEFORE_GATE) let square = dot(values, values);
        @else let square = dot(gated, gated);
        squares += select(0.0, square, within < GROUP_VEC4S);
        @if(SHARED_WEIGHT) let weight = norm_weight[WEIGHT_OFFSET / 4 + vec4_idx % GROUP_VEC4S];
        @else let weight = norm_weight[vec4_idx];
        own[iter] = gated * weight;
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(4 * GROUP_VEC4S) + EPSILON);
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let within = iter * THREADS + thread.index;
        let offset = row * (OUTPUT_STRIDE / 4) + id.x * GROUP_VEC4S + within;
        if within < GROUP_VEC4S {
            output[offset] = own[iter] * factor;
        }
        @if(INT8) store_int8(thread.index, offset, own[iter] * factor, within < GROUP_VEC4S);
    }
}
