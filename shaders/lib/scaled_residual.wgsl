// A scaled residual connection: residual scale ⊙ residual + update scale ⊙ update + shift. With MOE_COMBINE, the update is
// the MoE combine of the row's experts.

import constants::VEC4S;
import package::lib::moe_sum::weighted_expert_sum;

@group(0) @binding(4) var<storage> table: array<vec4<f32>>; // [5, VEC4S]: the two scales, shift, weight, bias
@group(0) @binding(5) var<storage> update: array<vec4<f32>>; // [rows, VEC4S]
@if(IN_PLACE) @group(0) @binding(6) var<storage, read_write> residual: array<vec4<f32>>; // [rows, VEC4S]
@if(!IN_PLACE) @group(0) @binding(6) var<storage> residual: array<vec4<f32>>;
// On entry this holds the previous norm's result, which SKIP_PASSES_INPUT uses for a row that skips the experts.
@group(0) @binding(7) var<storage, read_write> normed: array<vec4<f32>>; // [rows, VEC4S]

// These are the offsets in `table` of the parameters of the norm that follows.
const NORM_WEIGHT = 3 * VEC4S;
const NORM_BIAS = 4 * VEC4S;

fn update_at(row: u32, vec4_idx: u32) -> vec4<f32> {
    @if(SKIP_PASSES_INPUT) return weighted_expert_sum(row, vec4_idx, normed[row * VEC4S + vec4_idx]);
    @elif(MOE_COMBINE) return weighted_expert_sum(row, vec4_idx, vec4(0.0));
    @elif(UPDATE) return update[row * VEC4S + vec4_idx];
    @else return vec4(0.0);
}

fn scaled_sum(row: u32, vec4_idx: u32) -> vec4<f32> {
    return table[vec4_idx] * residual[row * VEC4S + vec4_idx] + table[VEC4S + vec4_idx] * update_at(row, vec4_idx)
        + table[2 * VEC4S + vec4_idx];
}
