// A scaled residual connection and the norm that follows it, a row to a workgroup:
//   stream = kept ⊙ stream + added ⊙ update + shift;   normed = gain ⊙ norm(stream) + bias

import constants::{EPSILON, QUADS, THREADS, WIDTH};
import package::lib::int8_output::store_bytes;
import package::lib::math::sum_of;
import package::lib::moe_sum::mixture;
import package::lib::reduce::{Thread, workgroup_sum};

@group(0) @binding(1) var<storage> table: array<vec4<f32>>; // [5, QUADS]: kept, added, shift, gain, bias
@group(0) @binding(2) var<storage> update: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(3) var<storage, read_write> stream: array<vec4<f32>>; // [rows, QUADS]
@group(0) @binding(4) var<storage, read_write> normed: array<vec4<f32>>; // [rows, QUADS]; on entry, the last norm's

const TURNS = (QUADS + THREADS - 1) / THREADS;

struct Quad {
    stream: vec4<f32>,
    gain: vec4<f32>,
    bias: vec4<f32>,
}

fn within_row(quad: u32, values: vec4<f32>) -> vec4<f32> {
    return select(vec4(0.0), values, 4 * quad + vec4(0u, 1u, 2u, 3u) < vec4(WIDTH));
}

fn update_at(row: u32, quad: u32) -> vec4<f32> {
    @if(SKIP_PASSES_INPUT) return mixture(row, quad, normed[row * QUADS + quad]);
    @elif(MIXTURE) return mixture(row, quad, vec4(0.0));
    @elif(UPDATE) return update[row * QUADS + quad];
    @else return vec4(0.0);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, thread: Thread) {
    let row = id.x;
    // All is read before the first barrier, so that the loads overlap.
    var own: array<Quad, TURNS>;
    var total = 0.0;
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        let quad = min(turn * THREADS + thread.index, QUADS - 1);
        let scaled = table[quad] * stream[row * QUADS + quad] + table[QUADS + quad] * update_at(row, quad);
        own[turn] = Quad(scaled + table[2 * QUADS + quad], table[3 * QUADS + quad], table[4 * QUADS + quad]);
        total += sum_of(within_row(turn * THREADS + thread.index, own[turn].stream));
    }
    var mean = 0.0;
    @if(CENTRED) mean = workgroup_sum(thread, total) / f32(WIDTH);
    var squares = 0.0;
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        let centred = within_row(turn * THREADS + thread.index, own[turn].stream - mean);
        squares += dot(centred, centred);
    }
    let factor = inverseSqrt(workgroup_sum(thread, squares) / f32(WIDTH) + EPSILON);
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        let quad = turn * THREADS + thread.index;
        let result = (own[turn].stream - mean) * factor * own[turn].gain + own[turn].bias;
        if quad < QUADS {
            stream[row * QUADS + quad] = own[turn].stream;
            normed[row * QUADS + quad] = result;
        }
        @if(BYTES) store_bytes(thread.index, row * QUADS + quad, result, quad < QUADS);
    }
}
