// Gates Mamba-2's output and normalises it in groups. A workgroup has one group of one row.

import constants::{EPSILON, GROUP_QUADS, INPUT_STRIDE, OUTPUT_STRIDE, THREADS};
import package::lib::int8_output::store_bytes;
import package::lib::math::silu;
import package::lib::reduce::{Thread, workgroup_sum};

@group(0) @binding(1) var<storage> input: array<vec4<f32>>; // [rows, INPUT_STRIDE / 4], the gate first
@group(0) @binding(2) var<storage> gain: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_STRIDE / 4], in place

const TURNS = (GROUP_QUADS + THREADS - 1) / THREADS;

fn gated(row: u32, quad: u32) -> vec4<f32> {
    let gate = input[row * (INPUT_STRIDE / 4) + quad];
    return output[row * (OUTPUT_STRIDE / 4) + quad] * vec4(silu(gate.x), silu(gate.y), silu(gate.z), silu(gate.w));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    var own: array<vec4<f32>, TURNS>;
    var squares = 0.0;
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        let within = turn * THREADS + thread.index;
        let quad = id.x * GROUP_QUADS + min(within, GROUP_QUADS - 1);
        let values = gated(id.y, quad);
        squares += select(0.0, dot(values, values), within < GROUP_QUADS);
        own[turn] = values * gain[quad];
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(4 * GROUP_QUADS) + EPSILON);
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        let within = turn * THREADS + thread.index;
        let place = id.y * (OUTPUT_STRIDE / 4) + id.x * GROUP_QUADS + within;
        if within < GROUP_QUADS {
            output[place] = own[turn] * factor;
        }
        @if(BYTES) store_bytes(thread.index, place, own[turn] * factor, within < GROUP_QUADS);
    }
}
