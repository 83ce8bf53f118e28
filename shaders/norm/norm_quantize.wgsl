// Prepares a matmul's input: an optional RMS norm (NORM) or gate (GATE), and then the activations in f32
// (F32), f16 (F16) or int8 (INT8). With OUTPUT_ROWS it gathers the rows that need logits.
// A gate is `input · sigmoid(gates)` or, with GELU, `gelu(input) · gates`.
//
// SLICES workgroups share a row. Each computes the whole row's statistics, which is quicker than another dispatch.

import constants::{EPSILON, FIRST_GATE_VEC4, GATE_HEAD_VEC4S, GATE_VEC4S, SLICES, THREADS, UNROLL, VEC4S, WIDTH};
import package::lib::encoded_output::{RowScale, store_encoded};
import package::lib::grid::unfold_group;
import package::lib::math::{gelu, max_of, sigmoid};
import package::lib::quantize::MIN_ABSMAX;
import package::lib::reduce::{Thread, workgroup_sum_and_max};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, VEC4S]
@group(0) @binding(2) var<storage> norm_weight: array<vec4<f32>>; // [VEC4S]
@group(0) @binding(7) var<storage> gates: array<vec4<f32>>; // [rows, GATE_VEC4S], read from FIRST_GATE_VEC4 on

fn gated(source: u32, vec4_idx: u32) -> vec4<f32> {
    // With GATE_BY_HEAD, the heads' gates lie one head apart.
    @if(GATE_BY_HEAD) let column = FIRST_GATE_VEC4 + vec4_idx + vec4_idx / GATE_HEAD_VEC4S * GATE_HEAD_VEC4S;
    @else let column = FIRST_GATE_VEC4 + vec4_idx;
    // The input's padding is zero, so any gate will do there.
    let own = gates[source / VEC4S * GATE_VEC4S + min(column, GATE_VEC4S - 1)];
    let values = input[source + vec4_idx];
    @if(GELU) return vec4(gelu(values.x), gelu(values.y), gelu(values.z), gelu(values.w)) * own;
    @else return values * vec4(sigmoid(own.x), sigmoid(own.y), sigmoid(own.z), sigmoid(own.w));
}

fn weighted(source: u32, vec4_idx: u32) -> vec4<f32> {
    @if(NORM) return input[source + vec4_idx] * norm_weight[vec4_idx];
    @elif(GATE) return gated(source, vec4_idx);
    @else return input[source + vec4_idx];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, thread: Thread) {
    let group = unfold_group(folded);
    let row = group.y;
    var source = row * VEC4S;
    @if(OUTPUT_ROWS) {
        source = batch.outputs[row] * VEC4S;
    }

    var factor = 1.0;
    var row_absmax = MIN_ABSMAX;
    @if(NORM || F16) {
        var squares = 0.0;
        for (var first = thread.index; first < VEC4S; first += UNROLL * THREADS) {
            @unroll for (var iter = 0u; iter < UNROLL; iter++) {
                let vec4_idx = min(first + iter * THREADS, VEC4S - 1);
                squares += select(0.0, dot(input[source + vec4_idx], input[source + vec4_idx]),
                    first + iter * THREADS < VEC4S);
                row_absmax = max(row_absmax, max_of(abs(weighted(source, vec4_idx))));
            }
        }
        let totals = workgroup_sum_and_max(thread, squares, row_absmax);
        row_absmax = totals.max;
        @if(NORM) {
            factor = inverseSqrt(totals.sum / f32(WIDTH) + EPSILON);
        }
    }

    for (var first = group.x * THREADS; first < VEC4S; first += SLICES * THREADS) {
        let vec4_idx = first + thread.index;
        let values = weighted(source, min(vec4_idx, VEC4S - 1));
        store_encoded(thread.index, row, vec4_idx, values, RowScale(factor, row_absmax));
    }
}
