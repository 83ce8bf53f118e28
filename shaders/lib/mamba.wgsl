// What the Mamba-2 kernels share: the layout of the input projection, its convolution, and the step sizes.

import constants::{GROUPS, HEAD_SIZE, HEADS, INPUT_STRIDE, STATE_SIZE, TAPS};
import package::lib::math::silu;
import package::lib::step::Span;

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, INPUT_STRIDE]: gate, CHANNELS, HEADS step sizes
@group(0) @binding(2) var<storage> table: array<f32>;
@group(0) @binding(3) var<storage, read_write> history: array<f32>; // [slots, TAPS − 1, CHANNELS]
@group(0) @binding(4) var<storage, read_write> states: array<f32>; // [slots, HEADS, HEAD_SIZE, STATE_SIZE]

// The channels are x, then B, then C.
const INNER = HEADS * HEAD_SIZE;
const CHANNELS = INNER + 2 * GROUPS * STATE_SIZE;
// The tokens of a run of the scan.
const CHUNK = 32u;

// The parts of the table, as `MambaWeights` lays them out. The first is the taps, [TAPS, CHANNELS].
const CONVOLUTION_BIAS = TAPS * CHANNELS;
const STEP_BIAS = CONVOLUTION_BIAS + CHANNELS;
const DECAY_RATE = STEP_BIAS + HEADS;
const SKIP_GAIN = DECAY_RATE + HEADS;

fn group_of(head: u32) -> u32 {
    return head / (HEADS / GROUPS);
}

fn first_b(group: u32) -> u32 {
    return INNER + group * STATE_SIZE;
}

fn first_c(group: u32) -> u32 {
    return INNER + (GROUPS + group) * STATE_SIZE;
}

// Where S[p, n] is. A `p` past the last stands for that one.
fn state_index(slot: u32, head: u32, p: u32, n: u32) -> u32 {
    return ((slot * HEADS + head) * HEAD_SIZE + min(p, HEAD_SIZE - 1)) * STATE_SIZE + n;
}

fn initial_state(span: Span, head: u32, p: u32, n: u32) -> f32 {
    return select(states[state_index(span.state_in, head, p, n)], 0.0, span.position == 0);
}

// A channel before the convolution, where rows are counted from the start of the history. Both places are read, since a
// branch would make each load wait for the one before.
fn recalled(span: Span, row: u32, channel: u32) -> f32 {
    let fresh = input[(span.first_row + max(row, TAPS - 1) - (TAPS - 1)) * INPUT_STRIDE + INNER + channel];
    let kept = history[(span.state_in * (TAPS - 1) + select(0, row, row < TAPS - 1)) * CHANNELS + channel];
    return select(select(kept, 0.0, span.position == 0), fresh, row >= TAPS - 1);
}

// All that the convolution reads for one channel of one row.
struct Window {
    bias: f32,
    weights: array<f32, TAPS>,
    values: array<f32, TAPS>,
}

fn window_of(span: Span, row: u32, channel: u32) -> Window {
    var window: Window;
    window.bias = table[CONVOLUTION_BIAS + channel];
    @unroll for (var tap = 0u; tap < TAPS; tap++) {
        window.weights[tap] = table[tap * CHANNELS + channel];
        window.values[tap] = recalled(span, row + tap, channel);
    }
    return window;
}

fn convolved(window: Window) -> f32 {
    var sum = window.bias;
    @unroll for (var tap = 0u; tap < TAPS; tap++) {
        sum += window.weights[tap] * window.values[tap];
    }
    return silu(sum);
}

fn save_history(span: Span, channel: u32) {
    var last: array<f32, TAPS>;
    @unroll for (var row = 0u; row < TAPS - 1; row++) {
        last[row] = recalled(span, span.rows + row, channel);
    }
    @unroll for (var row = 0u; row < TAPS - 1; row++) {
        history[(span.state_out * (TAPS - 1) + row) * CHANNELS + channel] = last[row];
    }
}

struct Tick {
    size: f32, // Δ
    decay: f32, // exp(Δ·A)
}

fn tick_of(step_row: u32, head: u32) -> Tick {
    let size = softplus(input[step_row * INPUT_STRIDE + INNER + CHANNELS + head] + table[STEP_BIAS + head]);
    return Tick(size, exp(-size * table[DECAY_RATE + head]));
}

// log(1 + e) = 2·atanh(e / (2 + e)), by its series: `log` has no digits left where `e` is small.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let z = e / (2.0 + e);
    let zz = z * z;
    let series = 1.0 + zz * (1.0 / 3 + zz * (0.2 + zz * (1.0 / 7 + zz * (1.0 / 9 + zz * (1.0 / 11 + zz / 13)))));
    return max(x, 0.0) + 2.0 * z * series;
}
