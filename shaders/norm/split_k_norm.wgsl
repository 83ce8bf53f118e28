// Does the work of `split_k_reduce`, and then that of `norm_quantize` with a norm. A workgroup takes one row, and keeps it
// in registers.

import constants::{EPSILON, ITERATIONS, THREADS, VEC4S, WIDTH};
import package::lib::encoded_output::{RowScale, store_encoded};
import package::lib::math::max_of;
import package::lib::quantize::MIN_ABSMAX;
import package::lib::reduce::{Thread, workgroup_sum_and_max};
import package::lib::split_k_result::{reduce_parts, store_result};

@group(0) @binding(2) var<storage> norm_weight: array<vec4<f32>>; // [VEC4S]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let row = group.x;
    var sums: array<vec4<f32>, ITERATIONS>;
    var weighted: array<vec4<f32>, ITERATIONS>;
    // All loads come before the first store, so that none waits for another.
    @unroll for (var iter = 0u; iter < ITERATIONS; iter++) {
        let vec4_idx = iter * THREADS + thread.index;
        sums[iter] = reduce_parts(row, vec4_idx);
        weighted[iter] = sums[iter] * norm_weight[min(vec4_idx, VEC4S - 1)];
    }
    var squares = 0.0;
    var absmax = MIN_ABSMAX;
    @unroll for (var iter = 0u; iter < ITERATIONS; iter++) {
        store_result(row, iter * THREADS + thread.index, sums[iter]);
        squares += dot(sums[iter], sums[iter]);
        absmax = max(absmax, max_of(abs(weighted[iter])));
    }
    let totals = workgroup_sum_and_max(thread, squares, absmax);
    let scale = RowScale(inverseSqrt(totals.sum / f32(WIDTH) + EPSILON), totals.max);
    @unroll for (var iter = 0u; iter < ITERATIONS; iter++) {
        store_encoded(thread.index, row, iter * THREADS + thread.index, weighted[iter], scale);
    }
}
