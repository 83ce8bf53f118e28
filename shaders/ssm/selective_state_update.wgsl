// Mamba-2's selective scan for decode, one token after the other: the convolution, the state update and the output, in
// one dispatch. A workgroup handles SLICE channels of one head, and LANES threads keep each channel's state in
// registers.
//
// In a step of many rows (CONVOLVED) it takes the decode spans, and `causal_conv1d` has done the convolution.

import constants::{GROUPS, HEADS, HEAD_SIZE, LANES, OUTPUT_STRIDE, SLICE, STATE_SIZE, THREADS};
@if(CONVOLVED) import constants::CHANNEL_VEC4S;
import package::lib::causal_conv::{ConvWindow, conv_silu, input, load_conv_window, save_conv_state, table};
import package::lib::mamba::{D_OFFSET, TimeStep, b_offset, c_offset, group_of, load_time_step, state_index};
import package::lib::prefetch::opaque_true;
import package::lib::step::batch;

// This is the SSM state of `lib/mamba.wgsl`, read as vec4s.
// [state slots, HEADS, HEAD_SIZE, STATE_VEC4S]
@group(0) @binding(4) var<storage, read_write> ssm_state_vec4s: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>; // [rows, OUTPUT_STRIDE]
@group(0) @binding(6) var<storage> channels: array<f32>; // [rows, 4 * CHANNEL_VEC4S]

const STATE_VEC4S = STATE_SIZE / 4;
const ITERS = (STATE_VEC4S + LANES - 1) / LANES;
// The workgroup convolves ITEMS channels: B, C and its slice of x.
const FIRST_X = 2 * STATE_SIZE;
const ITEMS = FIRST_X + SLICE;

var<workgroup> sh_convolved: array<f32, ITEMS>;
var<workgroup> sh_sums: array<f32, THREADS>;

fn channel_of(item: u32, head: u32, first: u32) -> u32 {
    let of_group = select(c_offset(group_of(head)) - STATE_SIZE, b_offset(group_of(head)), item < STATE_SIZE) + item;
    return select(head * HEAD_SIZE + min(first + item - FIRST_X, HEAD_SIZE - 1), of_group, item < FIRST_X);
}

fn convolved_vec4(vec4_idx: u32) -> vec4<f32> {
    return vec4(sh_convolved[4 * vec4_idx], sh_convolved[4 * vec4_idx + 1], sh_convolved[4 * vec4_idx + 2],
        sh_convolved[4 * vec4_idx + 3]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    @if(CONVOLVED) let span = batch.spans[batch.sorted_spans[id.z].span];
    @else let span = batch.spans[id.z];
    let head = id.y;
    let first = id.x * SLICE;
    let own = min(thread / LANES, SLICE - 1);
    let has_channel = thread < SLICE * LANES && first + own < HEAD_SIZE;
    let d = table[D_OFFSET + head];

    var state: array<vec4<f32>, ITERS>;
    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let vec4_idx = min(iter * LANES + thread % LANES, STATE_VEC4S - 1);
        state[iter] = ssm_state_vec4s[state_index(span.state_in, head, first + own, 0) / 4 + vec4_idx];
    }
    for (var row = 0u; row < span.rows; row++) {
        var time_step: TimeStep;
        @if(CONVOLVED) {
            time_step = load_time_step(span.first_row + row, head);
            @unroll for (var iter = 0u; iter < (ITEMS + THREADS - 1) / THREADS; iter++) {
                let item = min(iter * THREADS + thread, ITEMS - 1);
                let channel = channel_of(item, head, first);
                sh_convolved[item] = channels[(span.first_row + row) * 4 * CHANNEL_VEC4S + channel];
            }
        }
        @else for (var first_item = 0u; first_item < ITEMS; first_item += THREADS) {
            let item = min(first_item + thread, ITEMS - 1);
            var window: ConvWindow;
            if opaque_true(row, arrayLength(&input)) {
                window = load_conv_window(span, row, channel_of(item, head, first));
                time_step = load_time_step(span.first_row + row, head);
            }
            sh_convolved[item] = conv_silu(window);
        }
        workgroupBarrier();
        let x = sh_convolved[FIRST_X + own];
        var sum = 0.0;
        @unroll for (var iter = 0u; iter < ITERS; iter++) {
            let vec4_idx = iter * LANES + thread % LANES;
            if STATE_VEC4S % LANES == 0 || vec4_idx < STATE_VEC4S {
                let kept = select(time_step.decay * state[iter], vec4(0.0), span.position + row == 0);
                state[iter] = kept + time_step.dt * x * convolved_vec4(vec4_idx);
                sum += dot(state[iter], convolved_vec4(STATE_VEC4S + vec4_idx));
            }
        }
        sh_sums[thread] = sum;
        workgroupBarrier();
        if has_channel && thread % LANES == 0 {
            var total = d * x;
            @unroll for (var lane = 0u; lane < LANES; lane++) {
                total += sh_sums[thread + lane];
            }
            output[(span.first_row + row) * OUTPUT_STRIDE + head * HEAD_SIZE + first + own] = total;
        }
    }

    @unroll for (var iter = 0u; iter < ITERS; iter++) {
        let vec4_idx = iter * LANES + thread % LANES;
        if has_channel && vec4_idx < STATE_VEC4S {
            ssm_state_vec4s[state_index(span.state_out, head, first + own, 0) / 4 + vec4_idx] = state[iter];
        }
    }
    // Only the first workgroup of a group saves the convolution state of the group's B and C.
    @if(!CONVOLVED) {
        let first_saved = select(FIRST_X, 0, first == 0 && head % (HEADS / GROUPS) == 0);
        for (var item = first_saved + thread; item < FIRST_X + min(SLICE, HEAD_SIZE - first); item += THREADS) {
            save_conv_state(span, channel_of(item, head, first));
        }
    }
}
