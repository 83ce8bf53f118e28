// A scaled residual connection and the norm after it: an RMS norm or, with LAYER_NORM, a LayerNorm. A workgroup handles
// one row:
//   new residual = the connection's sum, which with IN_PLACE replaces the residual
//   normed       = weight ⊙ norm(new residual) + bias

import constants::{EPSILON, THREADS, VEC4S, WIDTH};
import package::lib::int8_output::store_int8;
import package::lib::math::sum_of;
import package::lib::reduce::{Thread, workgroup_sum};
import package::lib::scaled_residual::{NORM_BIAS, NORM_WEIGHT, normed, residual, scaled_sum, table};

@group(0) @binding(1) var<storage, read_write> new_residual: array<vec4<f32>>; // [rows, VEC4S]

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

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let row = id.x;
    // Everything is read before the first barrier, so that the loads overlap.
    var own: array<Loaded, ITERS>;
    var total = 0.0;
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let vec4_idx = min(iter * THREADS + thread.index, VEC4S - 1);
        own[iter] = Loaded(scaled_sum(row, vec4_idx), table[NORM_WEIGHT + vec4_idx], table[NORM_BIAS + vec4_idx]);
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
            @if(IN_PLACE) residual[row * VEC4S + vec4_idx] = own[iter].residual;
            @else new_residual[row * VEC4S + vec4_idx] = own[iter].residual;
            normed[row * VEC4S + vec4_idx] = result;
        }
        @if(INT8) store_int8(thread.index, row * VEC4S + vec4_idx, result, vec4_idx < VEC4S);
    }
}
