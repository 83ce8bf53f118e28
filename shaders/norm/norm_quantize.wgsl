// Prepares a matmul's input: an optional RMS norm (NORM) or sigmoid gate (GATE), and then the activations in f32
// (FLOATS), f16 (HALVES) or int8 (BYTES). With OUTPUT_ROWS it gathers the rows that need logits.
//
// SLICES workgroups share a row. Each computes the whole row's statistics, which is quicker than another dispatch.

import constants::{BUNDLE, EPSILON, GATE_QUADS, QUADS, SLICES, THREADS, WIDTH};
import package::lib::grid::unfold_group;
import package::lib::int8_output::{scales, store_int8};
import package::lib::math::{max_of, sigmoid};
import package::lib::quantize::{MIN_ABSMAX, f16_scale, quantize_f16, quantized_offset};
import package::lib::reduce::{Thread, workgroup_sum_and_max};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(2) var<storage> gain: array<vec4<f32>>; // [QUADS]
@group(0) @binding(3) var<storage, read_write> floats: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(4) var<storage, read_write> halves: array<vec2<u32>>; // [rows, QUADS], each in the order `xzyw`
@group(0) @binding(7) var<storage> gates: array<vec4<f32>>; // [rows, GATE_QUADS]; the first QUADS are read

fn gate(source: u32, vec4_idx: u32) -> vec4<f32> {
    let logits = gates[source / QUADS * GATE_QUADS + vec4_idx];
    return vec4(sigmoid(logits.x), sigmoid(logits.y), sigmoid(logits.z), sigmoid(logits.w));
}

fn weighted(source: u32, vec4_idx: u32) -> vec4<f32> {
    @if(NORM) return input[source + vec4_idx] * gain[vec4_idx];
    @elif(GATE) return input[source + vec4_idx] * gate(source, vec4_idx);
    @else return input[source + vec4_idx];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, thread: Thread) {
    let group = unfold_group(folded);
    let row = group.y;
    var source = row * QUADS;
    @if(OUTPUT_ROWS) {
        source = batch.outputs[row] * QUADS;
    }

    var factor = 1.0;
    var row_absmax = MIN_ABSMAX;
    @if(NORM || HALVES) {
        var squares = 0.0;
        for (var first = thread.index; first < QUADS; first += BUNDLE * THREADS) {
            @unroll for (var iter = 0u; iter < BUNDLE; iter++) {
                let vec4_idx = min(first + iter * THREADS, QUADS - 1);
                squares += select(0.0, dot(input[source + vec4_idx], input[source + vec4_idx]),
                    first + iter * THREADS < QUADS);
                row_absmax = max(row_absmax, max_of(abs(weighted(source, vec4_idx))));
            }
        }
        let totals = workgroup_sum_and_max(thread, squares, row_absmax);
        row_absmax = totals.max;
        @if(NORM) {
            factor = inverseSqrt(totals.sum / f32(WIDTH) + EPSILON);
        }
    }

    for (var first = group.x * THREADS; first < QUADS; first += SLICES * THREADS) {
        let vec4_idx = first + thread.index;
        let values = weighted(source, min(vec4_idx, QUADS - 1));
        if vec4_idx < QUADS {
            @if(FLOATS) floats[row * QUADS + vec4_idx] = values * factor;
            @if(HALVES) halves[quantized_offset(row, vec4_idx, QUADS)] = quantize_f16(values, row_absmax);
        }
        @if(BYTES) store_int8(thread.index, row * QUADS + vec4_idx, values * factor, vec4_idx < QUADS);
    }
    @if(HALVES) if thread.index == 0 {
        scales[row] = factor * f16_scale(row_absmax);
    }
}
