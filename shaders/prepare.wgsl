// Makes a product's input: picks rows, normalises or gates them, and encodes them as f32, f16 or int8.
//
// A row is shared by SLICES workgroups. Each measures all of it, which is quicker than another dispatch.

import constants::{EPSILON, GATE_QUADS, QUADS, SLICES, THREADS, WIDTH};
import package::lib::encoding::{BLOCK_QUADS, TINY, byte_scale, to_bytes};
import package::lib::maths::{max_of, sigmoid, to_halves};
import package::lib::reduce::{Thread, workgroup_totals};
import package::lib::step::batch;

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(2) var<storage> gain: array<vec4<f32>>; // [QUADS]
@group(0) @binding(3) var<storage, read_write> floats: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(4) var<storage, read_write> halves: array<vec2<u32>>; // [rows, QUADS]
@group(0) @binding(5) var<storage, read_write> bytes: array<u32>; // [rows, QUADS]
@group(0) @binding(6) var<storage, read_write> scales: array<f32>; // halves: [rows]; bytes: [rows, QUADS / 8]
@group(0) @binding(7) var<storage> gates: array<vec4<f32>>; // [rows, GATE_QUADS], of which the first QUADS count

// What a row's largest value becomes in f16: high, so that small ones keep their digits.
const HALF_PEAK = 4096.0;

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
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let row = group.y;
    var source = row * QUADS;
    @if(OUTPUT_ROWS) {
        source = batch.outputs[row] * QUADS;
    }

    var factor = 1.0;
    var row_peak = TINY;
    @if(NORM || HALVES) {
        var squares = 0.0;
        for (var quad = thread.index; quad < QUADS; quad += THREADS) {
            squares += dot(input[source + quad], input[source + quad]);
            row_peak = max(row_peak, max_of(abs(gained(source, quad))));
        }
        let totals = workgroup_totals(thread, squares, row_peak);
        row_peak = totals.largest;
        @if(NORM) {
            factor = inverseSqrt(totals.sum / f32(WIDTH) + EPSILON);
        }
    }

    for (var quad = group.x * THREADS + thread.index; quad < QUADS; quad += SLICES * THREADS) {
        let values = gained(source, quad);
        let place = row * QUADS + quad;
        @if(BYTES) {
            var peak = TINY;
            @unroll for (var other = 0u; other < BLOCK_QUADS; other++) {
                peak = max(peak, max_of(abs(gained(source, quad - quad % BLOCK_QUADS + other))));
            }
            bytes[place] = to_bytes(values, peak);
            scales[place / BLOCK_QUADS] = byte_scale(factor * peak);
        }
        @elif(HALVES) {
            halves[place] = to_halves(values * (HALF_PEAK / row_peak));
            if quad == 0 {
                scales[row] = factor * row_peak / HALF_PEAK;
            }
        }
        @else {
            floats[place] = values * factor;
        }
    }
}
