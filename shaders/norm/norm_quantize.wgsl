// Makes a product's input: picks rows, normalises or gates them, and encodes them as f32, f16 or int8. Rows
// of f16 have one scale each.
//
// A row is shared by SLICES workgroups. Each measures all of it, which is quicker than another dispatch.

import constants::{BUNDLE, EPSILON, GATE_QUADS, QUADS, SLICES, THREADS, WIDTH};
import package::lib::grid::unfold_group;
import package::lib::int8_output::{scales, store_bytes};
import package::lib::quantize::{TINY, encoded_place, half_scale, to_scaled_halves};
import package::lib::math::{max_of, sigmoid};
import package::lib::reduce::{Thread, workgroup_totals};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(2) var<storage> gain: array<vec4<f32>>; // [QUADS]
@group(0) @binding(3) var<storage, read_write> floats: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(4) var<storage, read_write> halves: array<vec2<u32>>; // [rows, QUADS], each in the order `xzyw`
@group(0) @binding(7) var<storage> gates: array<vec4<f32>>; // [rows, GATE_QUADS], of which the first QUADS count

fn gate(source: u32, quad: u32) -> vec4<f32> {
    let logits = gates[source / QUADS * GATE_QUADS + quad];
    return vec4(sigmoid(logits.x), sigmoid(logits.y), sigmoid(logits.z), sigmoid(logits.w));
}

fn gained(source: u32, quad: u32) -> vec4<f32> {
    @if(NORM) return input[source + quad] * gain[quad];
    @elif(GATE) return input[source + quad] * gate(source, quad);
    @else return input[source + quad];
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
    var row_peak = TINY;
    @if(NORM || HALVES) {
        var squares = 0.0;
        for (var first = thread.index; first < QUADS; first += BUNDLE * THREADS) {
            @unroll for (var turn = 0u; turn < BUNDLE; turn++) {
                let quad = min(first + turn * THREADS, QUADS - 1);
                squares += select(0.0, dot(input[source + quad], input[source + quad]), first + turn * THREADS < QUADS);
                row_peak = max(row_peak, max_of(abs(gained(source, quad))));
            }
        }
        let totals = workgroup_totals(thread, squares, row_peak);
        row_peak = totals.largest;
        @if(NORM) {
            factor = inverseSqrt(totals.sum / f32(WIDTH) + EPSILON);
        }
    }

    for (var first = group.x * THREADS; first < QUADS; first += SLICES * THREADS) {
        let quad = first + thread.index;
        let values = gained(source, min(quad, QUADS - 1));
        if quad < QUADS {
            @if(FLOATS) floats[row * QUADS + quad] = values * factor;
            @if(HALVES) halves[encoded_place(row, quad, QUADS)] = to_scaled_halves(values, row_peak);
        }
        @if(BYTES) store_bytes(thread.index, row * QUADS + quad, values * factor, quad < QUADS);
    }
    @if(HALVES) if thread.index == 0 {
        scales[row] = factor * half_scale(row_peak);
    }
}
