// Mamba-2 for a token or a few: the convolution, the state's update and its read-out in one dispatch. A workgroup has
// SLICE channels of one head, and LANES threads keep the state of each in registers.

import constants::{GROUPS, HEAD_SIZE, HEADS, LANES, OUTPUT_STRIDE, SLICE, STATE_SIZE, THREADS};
import package::lib::prefetch::together;
import package::lib::mamba::{
    SKIP_GAIN, Tick, Window, convolved, first_b, first_c, group_of, input, save_history, state_index, table, tick_of,
    window_of,
};
import package::lib::step::batch;

@group(0) @binding(4) var<storage, read_write> state_quads: array<vec4<f32>>; // the `states` of `lib/mamba`
@group(0) @binding(5) var<storage, read_write> output: array<f32>; // [rows, OUTPUT_STRIDE]

const STATE_QUADS = STATE_SIZE / 4;
const TURNS = (STATE_QUADS + LANES - 1) / LANES;
// What the workgroup convolves: B, C, and its slice of x.
const FIRST_X = 2 * STATE_SIZE;
const ITEMS = FIRST_X + SLICE;

var<workgroup> sh_convolved: array<f32, ITEMS>;
var<workgroup> sh_sums: array<f32, THREADS>;

fn channel_of(item: u32, head: u32, first: u32) -> u32 {
    let of_group = select(first_c(group_of(head)) - STATE_SIZE, first_b(group_of(head)), item < STATE_SIZE) + item;
    return select(head * HEAD_SIZE + min(first + item - FIRST_X, HEAD_SIZE - 1), of_group, item < FIRST_X);
}

fn convolved_quad(quad: u32) -> vec4<f32> {
    return vec4(sh_convolved[4 * quad], sh_convolved[4 * quad + 1], sh_convolved[4 * quad + 2], sh_convolved[4 * quad + 3]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let span = batch.spans[id.z];
    let head = id.y;
    let first = id.x * SLICE;
    let own = min(thread / LANES, SLICE - 1);
    let has_channel = thread < SLICE * LANES && first + own < HEAD_SIZE;
    let skip_gain = table[SKIP_GAIN + head];

    var state: array<vec4<f32>, TURNS>;
    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        let quad = min(turn * LANES + thread % LANES, STATE_QUADS - 1);
        state[turn] = state_quads[state_index(span.state_in, head, first + own, 0) / 4 + quad];
    }
    for (var row = 0u; row < span.rows; row++) {
        var tick: Tick;
        for (var first_item = 0u; first_item < ITEMS; first_item += THREADS) {
            let item = min(first_item + thread, ITEMS - 1);
            var window: Window;
            if together(row, arrayLength(&input)) {
                window = window_of(span, row, channel_of(item, head, first));
                tick = tick_of(span.first_row + row, head);
            }
            sh_convolved[item] = convolved(window);
        }
        workgroupBarrier();
        let x = sh_convolved[FIRST_X + own];
        var sum = 0.0;
        @unroll for (var turn = 0u; turn < TURNS; turn++) {
            let quad = turn * LANES + thread % LANES;
            if STATE_QUADS % LANES == 0 || quad < STATE_QUADS {
                let kept = select(tick.decay * state[turn], vec4(0.0), span.position + row == 0);
                state[turn] = kept + tick.size * x * convolved_quad(quad);
                sum += dot(state[turn], convolved_quad(STATE_QUADS + quad));
            }
        }
        sh_sums[thread] = sum;
        workgroupBarrier();
        if has_channel && thread % LANES == 0 {
            var total = skip_gain * x;
            @unroll for (var lane = 0u; lane < LANES; lane++) {
                total += sh_sums[thread + lane];
            }
            output[(span.first_row + row) * OUTPUT_STRIDE + head * HEAD_SIZE + first + own] = total;
        }
    }

    @unroll for (var turn = 0u; turn < TURNS; turn++) {
        let quad = turn * LANES + thread % LANES;
        if has_channel && quad < STATE_QUADS {
            state_quads[state_index(span.state_out, head, first + own, 0) / 4 + quad] = state[turn];
        }
    }
    // The first workgroup of a group saves its B and C.
    let first_saved = select(FIRST_X, 0, first == 0 && head % (HEADS / GROUPS) == 0);
    for (var item = first_saved + thread; item < FIRST_X + min(SLICE, HEAD_SIZE - first); item += THREADS) {
        save_history(span, channel_of(item, head, first));
    }
}
