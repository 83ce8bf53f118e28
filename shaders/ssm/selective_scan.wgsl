// Mamba-2's selective scan for prefill, in the chunked form (SSD) of Dao and Gu, "Transformers are SSMs" (2024). A
// workgroup handles SLICE channels of one head. All tokens of a chunk are computed at once, from each other and from
// the state at the chunk's start. Only that state passes from chunk to chunk.
//
// The decay from token s to token t is a product of factors below 1, built up from t backwards. Unlike a difference of
// cumulative sums of logarithms, it can neither overflow nor cancel.

import constants::{CHANNEL_VEC4S, GROUPS, HEAD_SIZE, OUTPUT_STRIDE, SLICE, STATE_SIZE};
import package::lib::causal_conv::table;
import package::lib::mamba::{
    CHUNK, D_OFFSET, b_offset, c_offset, group_of, initial_state, load_time_step, ssm_state, state_index,
};
import package::lib::step::batch;

@group(0) @binding(5) var<storage> channels: array<vec4<f32>>; // [rows, CHANNEL_VEC4S]
@group(0) @binding(6) var<storage> chunk_cb: array<vec4<f32>>; // [rows, GROUPS, CHUNK / 4]
@group(0) @binding(7) var<storage, read_write> output: array<vec4<f32>>; // [rows, OUTPUT_STRIDE / 4]

const SLICE_VEC4S = SLICE / 4;
const THREADS = CHUNK * SLICE_VEC4S;

var<workgroup> sh_state: array<array<vec4<f32>, STATE_SIZE + 1>, SLICE_VEC4S>; // padded against bank conflicts
var<workgroup> sh_inputs: array<array<vec4<f32>, SLICE_VEC4S>, CHUNK>; // Δ·x
var<workgroup> sh_decays: array<f32, CHUNK>;

// Returns one vec4 of a token's output S·C, from the chunk's tokens up to it and from the state before the chunk.
fn chunk_output(row: u32, group: u32, token: u32, vec4_idx: u32) -> vec4<f32> {
    var sum = vec4(0.0);
    var decay = 1.0;
    for (var back = 1u; back <= CHUNK / 4; back++) {
        let cb = chunk_cb[(row * GROUPS + group + 1) * (CHUNK / 4) - back];
        @unroll for (var lane = 0u; lane < 4; lane++) {
            let source = CHUNK + 3 - 4 * back - lane;
            if source <= token {
                sum += cb[3 - lane] * decay * sh_inputs[source][vec4_idx];
                decay *= sh_decays[source];
            }
        }
    }
    var from_state = vec4(0.0);
    for (var n = 0u; n < STATE_SIZE; n += 4) {
        let state = mat4x4(sh_state[vec4_idx][n], sh_state[vec4_idx][n + 1], sh_state[vec4_idx][n + 2],
            sh_state[vec4_idx][n + 3]);
        from_state += state * channels[row * CHANNEL_VEC4S + (c_offset(group) + n) / 4];
    }
    return sum + decay * from_state;
}

// Advances column `n` of the state to the end of the chunk.
fn advance_state(first_row: u32, last_row: u32, group: u32, n: u32) {
    var added: array<vec4<f32>, SLICE_VEC4S>;
    var decay = 1.0;
    for (var back = 1u; back <= CHUNK; back++) {
        let source = CHUNK - back;
        let b = channels[min(first_row + source, last_row) * CHANNEL_VEC4S + (b_offset(group) + n) / 4][n % 4];
        @unroll for (var vec4_idx = 0u; vec4_idx < SLICE_VEC4S; vec4_idx++) {
            added[vec4_idx] += b * decay * sh_inputs[source][vec4_idx];
        }
        decay *= sh_decays[source];
    }
    @unroll for (var vec4_idx = 0u; vec4_idx < SLICE_VEC4S; vec4_idx++) {
        sh_state[vec4_idx][n] = decay * sh_state[vec4_idx][n] + added[vec4_idx];
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = batch.spans[batch.sorted_spans[batch.decode_span_count + id.z].span];
    let head = id.y;
    let first = id.x * SLICE;
    for (var item = thread; item < SLICE_VEC4S * STATE_SIZE; item += THREADS) {
        var column: vec4<f32>;
        @unroll for (var lane = 0u; lane < 4; lane++) {
            column[lane] = initial_state(span, head, first + item / STATE_SIZE * 4 + lane, item % STATE_SIZE);
        }
        sh_state[item / STATE_SIZE][item % STATE_SIZE] = column;
    }

    let token = thread / SLICE_VEC4S;
    let vec4_idx = thread % SLICE_VEC4S;
    let channel_vec4 = (head * HEAD_SIZE + min(first + 4 * vec4_idx, HEAD_SIZE - 4)) / 4;
    let last_row = span.first_row + span.rows - 1;
    for (var first_row = span.first_row; first_row <= last_row; first_row += CHUNK) {
        let row = min(first_row + token, last_row);
        let x = channels[row * CHANNEL_VEC4S + channel_vec4];
        // A short chunk is padded with tokens that leave the state as it is.
        let inside = first_row + token <= last_row;
        let time_step = load_time_step(row, head);
        sh_inputs[token][vec4_idx] = x * select(0.0, time_step.dt, inside);
        sh_decays[token] = select(1.0, time_step.decay, inside);
        workgroupBarrier();
        if inside && first + 4 * vec4_idx < HEAD_SIZE {
            output[row * (OUTPUT_STRIDE / 4) + channel_vec4] =
                chunk_output(row, group_of(head), token, vec4_idx) + table[D_OFFSET + head] * x;
        }
        workgroupBarrier();
        for (var n = thread; n < STATE_SIZE; n += THREADS) {
            advance_state(first_row, last_row, group_of(head), n);
        }
        workgroupBarrier();
    }

    for (var item = thread; item < min(SLICE, HEAD_SIZE - first) * STATE_SIZE; item += THREADS) {
        let p = item / STATE_SIZE;
        ssm_state[state_index(span.state_out, head, first + p, item % STATE_SIZE)] =
            sh_state[p / 4][item % STATE_SIZE][p % 4];
    }
}
