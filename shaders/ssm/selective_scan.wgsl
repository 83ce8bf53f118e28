// Mamba-2 for many rows, in the chunked form of Dao and Gu, "Transformers are SSMs" (2024). A workgroup has SLICE
// channels of one head. All tokens of a chunk are worked out at once, from each other and from the state at the chunk's
// start; only that state passes from chunk to chunk.
//
// The decay from token s to token t is a product of factors under 1, built up from t backwards. Unlike a difference of
// summed logarithms, it can neither overflow nor cancel.

import constants::{CHANNEL_QUADS, GROUPS, HEAD_SIZE, OUTPUT_STRIDE, SLICE, STATE_SIZE};
import package::lib::mamba::{
    CHUNK, SKIP_GAIN, first_b, first_c, group_of, initial_state, state_index, states, table, tick_of,
};
import package::lib::step::batch;

@group(0) @binding(5) var<storage> channels: array<vec4<f32>>; // [rows, CHANNEL_QUADS]
@group(0) @binding(6) var<storage> overlaps: array<vec4<f32>>; // [rows, GROUPS, CHUNK / 4]
@group(0) @binding(7) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_STRIDE / 4]

const SLICE_QUADS = SLICE / 4;
const THREADS = CHUNK * SLICE_QUADS;

var<workgroup> sh_state: array<array<vec4<f32>, STATE_SIZE + 1>, SLICE_QUADS>; // padded against bank conflicts
var<workgroup> sh_inputs: array<array<vec4<f32>, SLICE_QUADS>, CHUNK>; // Δ·x
var<workgroup> sh_decays: array<f32, CHUNK>;

// One quad of what the chunk's tokens up to `token`, and the state before them, give that token.
fn read_out(row: u32, group: u32, token: u32, quad: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    var decay = 1.0;
    for (var back = 1u; back <= CHUNK / 4; back++) {
        let shared_part = overlaps[(row * GROUPS + group + 1) * (CHUNK / 4) - back];
        @unroll for (var lane = 0u; lane < 4; lane++) {
            let source = CHUNK + 3 - 4 * back - lane;
            if source <= token {
                sum += shared_part[3 - lane] * decay * sh_inputs[source][quad];
                decay *= sh_decays[source];
            }
        }
    }
    var carried = vec4(0.0);
    for (var n = 0u; n < STATE_SIZE; n += 4) {
        let state = mat4x4(sh_state[quad][n], sh_state[quad][n + 1], sh_state[quad][n + 2], sh_state[quad][n + 3]);
        carried += state * channels[row * CHANNEL_QUADS + (first_c(group) + n) / 4];
    }
    return sum + decay * carried;
}

// Takes column `n` of the state to the end of the chunk.
fn advance(first_row: u32, last_row: u32, group: u32, n: u32) {
    var added: array<vec4<f32>, SLICE_QUADS>;
    var decay = 1.0;
    for (var back = 1u; back <= CHUNK; back++) {
        let source = CHUNK - back;
        let b = channels[min(first_row + source, last_row) * CHANNEL_QUADS + (first_b(group) + n) / 4][n % 4];
        @unroll for (var quad = 0u; quad < SLICE_QUADS; quad++) {
            added[quad] += b * decay * sh_inputs[source][quad];
        }
        decay *= sh_decays[source];
    }
    @unroll for (var quad = 0u; quad < SLICE_QUADS; quad++) {
        sh_state[quad][n] = decay * sh_state[quad][n] + added[quad];
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = batch.spans[id.z];
    let head = id.y;
    let first = id.x * SLICE;
    for (var item = thread; item < SLICE_QUADS * STATE_SIZE; item += THREADS) {
        var column: vec4<f32>;
        @unroll for (var lane = 0u; lane < 4; lane++) {
            column[lane] = initial_state(span, head, first + item / STATE_SIZE * 4 + lane, item % STATE_SIZE);
        }
        sh_state[item / STATE_SIZE][item % STATE_SIZE] = column;
    }

    let token = thread / SLICE_QUADS;
    let quad = thread % SLICE_QUADS;
    let channel_quad = (head * HEAD_SIZE + min(first + 4 * quad, HEAD_SIZE - 4)) / 4;
    let last_row = span.first_row + span.rows - 1;
    for (var first_row = span.first_row; first_row <= last_row; first_row += CHUNK) {
        let row = min(first_row + token, last_row);
        let x = channels[row * CHANNEL_QUADS + channel_quad];
        // A short chunk is padded with tokens that leave the state as it is.
        let inside = first_row + token <= last_row;
        let tick = tick_of(row, head);
        sh_inputs[token][quad] = x * select(0.0, tick.size, inside);
        sh_decays[token] = select(1.0, tick.decay, inside);
        workgroupBarrier();
        if inside && first + 4 * quad < HEAD_SIZE {
            output[row * (OUTPUT_STRIDE / 4) + channel_quad] = read_out(row, group_of(head), token, quad) + table[SKIP_GAIN + head] * x;
        }
        workgroupBarrier();
        for (var n = thread; n < STATE_SIZE; n += THREADS) {
            advance(first_row, last_row, group_of(head), n);
        }
        workgroupBarrier();
    }

    for (var item = thread; item < min(SLICE, HEAD_SIZE - first) * STATE_SIZE; item += THREADS) {
        let p = item / STATE_SIZE;
        states[state_index(span.state_out, head, first + p, item % STATE_SIZE)] = sh_state[p / 4][item % STATE_SIZE][p % 4];
    }
}
