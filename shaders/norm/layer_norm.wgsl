// LayerNorm, in place. With F16 it also quantises the result for a GEMM. A workgroup handles one row, which it keeps in
// registers. The variance is summed around the mean, in a second pass, because an encoder's activations can have a mean
// that is far larger than their spread.

import constants::{EPSILON, THREADS, VEC4S, WIDTH};
import package::lib::math::max_of;
import package::lib::quantize::{MIN_ABSMAX, f16_scale, quantize_f16};
import package::lib::reduce::{Thread, workgroup_sum, workgroup_sum_and_max};

@group(0) @binding(1) var<storage> weight_and_bias: array<vec4<f32>>; // [2, VEC4S], padded with zeros
@group(0) @binding(2) var<storage, read_write> values: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(3) var<storage, read_write> f16_values: array<vec2<u32>>; // [rows, VEC4S]
@group(0) @binding(4) var<storage, read_write> scales: array<f32>; // [rows]

const THREAD_VEC4S = (VEC4S + THREADS - 1) / THREADS;

fn without_padding(vec4_idx: u32, channels: vec4<f32>) -> vec4<f32> {
    return select(vec4(0.0), channels, 4 * vec4_idx + vec4(0u, 1u, 2u, 3u) < vec4(WIDTH));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let start = group.x * VEC4S;
    var own: array<vec4<f32>, THREAD_VEC4S>;
    var sum = 0.0;
    for (var iter = 0u; iter < THREAD_VEC4S; iter++) {
        let vec4_idx = iter * THREADS + thread.index;
        own[iter] = without_padding(vec4_idx, values[start + min(vec4_idx, VEC4S - 1)]);
        sum += dot(own[iter], vec4(1.0));
    }
    let mean = workgroup_sum(thread, sum) / f32(WIDTH);
    var squares = 0.0;
    for (var iter = 0u; iter < THREAD_VEC4S; iter++) {
        own[iter] = without_padding(iter * THREADS + thread.index, own[iter] - mean);
        squares += dot(own[iter], own[iter]);
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
    var absmax = MIN_ABSMAX;
    for (var iter = 0u; iter < THREAD_VEC4S; iter++) {
        let vec4_idx = iter * THREADS + thread.index;
        if vec4_idx < VEC4S {
            own[iter] = own[iter] * factor * weight_and_bias[vec4_idx] + weight_and_bias[VEC4S + vec4_idx];
            values[start + vec4_idx] = own[iter];
            absmax = max(absmax, max_of(abs(own[iter])));
        }
    }
    @if(F16) {
        let row_absmax = workgroup_sum_and_max(thread, 0.0, absmax).max;
        for (var iter = 0u; iter < THREAD_VEC4S; iter++) {
            let vec4_idx = iter * THREADS + thread.index;
            if vec4_idx < VEC4S {
                f16_values[start + vec4_idx] = quantize_f16(own[iter], row_absmax);
            }
        }
        if thread.index == 0 {
            scales[group.x] = f16_scale(row_absmax);
        }
    }
}
