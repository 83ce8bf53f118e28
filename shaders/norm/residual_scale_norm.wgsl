// A scaled residual connection and the norm after it: an RMS norm or, with LAYER_NORM, a LayerNorm. With MOE_COMBINE,
// the update is the MoE combine of the row's experts. A workgroup handles one row:
//   residual = residual scale ⊙ residual + update scale ⊙ update + shift
//   normed   = weight ⊙ norm(residual) + bias

import constants::{EPSILON, THREADS, VEC4S, WIDTH};
import package::lib::int8_output::store_int8;
import package::lib::math::sum_of;
import package::lib::moe_sum::weighted_expert_sum;
import package::lib::reduce::{Thread, workgroup_sum};

@group(0) @binding(1) var<storage> table: array<vec4<f32>>; // [5, VEC4S]: the two scales, shift, weight, bias
@group(0) @binding(2) var<storage> update: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(3) var<storage, read_write> residual: array<vec4<f32>>; // [rows, VEC4S]
// On entry this holds the previous norm's result, which SKIP_PASSES_INPUT uses for a row that skips the experts.
@group(0) @binding(4) var<storage, read_write> normed: array<vec4<f32>>; // [rows, VEC4S]

const ITERS = (VEC4S + THREADS - 1) / THREADS;

struct Loaded {
    residual: vec4<f32>,
    weight: vec4<f32>,
    bias: vec4<f32>,
}

// Zeroes the values that lie in the padding past WIDTH.
fn within_row(vec4_idx: u32, values: vec4<f32>) -> vec4<f32> {
    return select(vec4(0.0), values, 4 * vec4_idx + vec4(0u, 1u, 2u, 3u) < vec4(WIDTH));
}

fn update_at(row: u32, vec4_idx: u32) -> vec4<f32> {
    @if(SKIP_PASSES_INPUT) return weighted_expert_sum(row, vec4_idx, normed[row * VEC4S + vec4_idx]);
    @elif(MOE_COMBINE) return weighted_expert_sum(row, vec4_idx, vec4(0.0));
    @elif(UPDATE) return update[row * VEC4S + vec4_idx];
    @else return vec4(0.0);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let row = id.x;
    // Everything is read before the first barrier, so that the loads overlap.
    var own: array<Loaded, ITERS>;
    var total = 0.0;
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let vec4_idx = min(iter * THREADS + thread.index, VEC4S - 1);
        let scaled =
            table[vec4_idx] * residual[row * VEC4S + vec4_idx] + table[VEC4S + vec4_idx] * update_at(row, vec4_idx);
        own[iter] =
            Loaded(scaled + table[2 * VEC4S + vec4_idx], table[3 * VEC4S + vec4_idx], table[4 * VEC4S + vec4_idx]);
        total += sum_of(within_row(iter * THREADS + thread.index, own[iter].residual));
    }
    var mean = 0.0;
    @if(LAYER_NORM) mean = workgroup_sum(thread, total) / f32(WIDTH);
    var squares = 0.0;
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let centred = within_row(iter * THREADS + thread.index, own[iter].residual - mean);
        squares += dot(centred, centred);
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let vec4_idx = iter * THREADS + thread.index;
        let result = (own[iter].residual - mean) * factor * own[iter].weight + own[iter].bias;
        if vec4_idx < VEC4S {
            residual[row * VEC4S + vec4_idx] = own[iter].residual;
            normed[row * VEC4S + vec4_idx] = result;
        }
        @if(INT8) store_int8(thread.index, row * VEC4S + vec4_idx, result, vec4_idx < VEC4S);
    }
}
