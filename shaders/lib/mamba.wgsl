// What the Mamba-2 kernels share: the layout of the input projection, the causal convolution and the time step Δ.
//
// The recurrence of one head is S ← exp(Δ·A)·S + Δ·x·Bᵀ, with the output y = S·C + D·x.

import constants::{CONV_KERNEL, GROUPS, HEADS, HEAD_SIZE, INPUT_STRIDE, STATE_SIZE};
import package::lib::math::silu;
import package::lib::step::Span;

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, INPUT_STRIDE]: the gate z, then x, B, C and dt
@group(0) @binding(2) var<storage> table: array<f32>; // the layer's small parameters; see the offsets below
@group(0) @binding(3) var<storage, read_write> conv_state: array<f32>; // [state slots, CONV_KERNEL − 1, CHANNELS]
@group(0) @binding(4) var<storage, read_write> ssm_state: array<f32>; // [state slots, HEADS, HEAD_SIZE, STATE_SIZE]

// The channels of the convolution are x, then B, then C.
const INNER = HEADS * HEAD_SIZE;
const CHANNELS = INNER + 2 * GROUPS * STATE_SIZE;
// The chunked scan takes this many tokens at a time.
const CHUNK = 32u;

// The offsets in `table`, as the host lays it out. The convolution's weights, [CONV_KERNEL, CHANNELS], come first. Its
// bias has one value for each channel; dt_bias, −A = exp(A_log) and D each have one for each head.
const CONV_BIAS_OFFSET = CONV_KERNEL * CHANNELS;
const DT_BIAS_OFFSET = CONV_BIAS_OFFSET + CHANNELS;
const NEG_A_OFFSET = DT_BIAS_OFFSET + HEADS;
const D_OFFSET = NEG_A_OFFSET + HEADS;

fn group_of(head: u32) -> u32 {
    return head / (HEADS / GROUPS);
}

fn b_offset(group: u32) -> u32 {
    return INNER + group * STATE_SIZE;
}

fn c_offset(group: u32) -> u32 {
    return INNER + (GROUPS + group) * STATE_SIZE;
}

// Returns the index of S[p, n] in the SSM state. `p` is clamped to the head's last channel.
fn state_index(slot: u32, head: u32, p: u32, n: u32) -> u32 {
    return ((slot * HEADS + head) * HEAD_SIZE + min(p, HEAD_SIZE - 1)) * STATE_SIZE + n;
}

fn initial_state(span: Span, head: u32, p: u32, n: u32) -> f32 {
    return select(ssm_state[state_index(span.state_in, head, p, n)], 0.0, span.position == 0);
}

// Returns one input of the convolution. Rows count from the start of the convolution state, which holds the CONV_KERNEL
// − 1 rows before the span. Both buffers are read, since a branch would make each load wait for the one before.
fn conv_input(span: Span, row: u32, channel: u32) -> f32 {
    let from_input =
        input[(span.first_row + max(row, CONV_KERNEL - 1) - (CONV_KERNEL - 1)) * INPUT_STRIDE + INNER + channel];
    let from_state =
        conv_state[(span.state_in * (CONV_KERNEL - 1) + select(0, row, row < CONV_KERNEL - 1)) * CHANNELS + channel];
    return select(select(from_state, 0.0, span.position == 0), from_input, row >= CONV_KERNEL - 1);
}

// All that the convolution reads for one channel of one row.
struct ConvWindow {
    bias: f32,
    weights: array<f32, CONV_KERNEL>,
    values: array<f32, CONV_KERNEL>,
}

fn load_conv_window(span: Span, row: u32, channel: u32) -> ConvWindow {
    var window: ConvWindow;
    window.bias = table[CONV_BIAS_OFFSET + channel];
    @unroll for (var k = 0u; k < CONV_KERNEL; k++) {
        window.weights[k] = table[k * CHANNELS + channel];
        window.values[k] = conv_input(span, row + k, channel);
    }
    return window;
}

fn conv_silu(window: ConvWindow) -> f32 {
    var sum = window.bias;
    @unroll for (var k = 0u; k < CONV_KERNEL; k++) {
        sum += window.weights[k] * window.values[k];
    }
    return silu(sum);
}

// Stores a channel's last CONV_KERNEL − 1 inputs, as the convolution state for the next step.
fn save_conv_state(span: Span, channel: u32) {
    var last: array<f32, CONV_KERNEL>;
    @unroll for (var row = 0u; row < CONV_KERNEL - 1; row++) {
        last[row] = conv_input(span, span.rows + row, channel);
    }
    @unroll for (var row = 0u; row < CONV_KERNEL - 1; row++) {
        conv_state[(span.state_out * (CONV_KERNEL - 1) + row) * CHANNELS + channel] = last[row];
    }
}

struct TimeStep {
    dt: f32, // Δ
    decay: f32, // exp(Δ·A)
}

fn load_time_step(step_row: u32, head: u32) -> TimeStep {
    let dt = softplus(input[step_row * INPUT_STRIDE + INNER + CHANNELS + head] + table[DT_BIAS_OFFSET + head]);
    return TimeStep(dt, exp(-dt * table[NEG_A_OFFSET + head]));
}

// Computes log(1 + e) as 2·atanh(e / (2 + e)), by its series, because `log` has no digits left where `e` is small.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let z = e / (2.0 + e);
    let zz = z * z;
    let series = 1.0 + zz * (1.0 / 3 + zz * (0.2 + zz * (1.0 / 7 + zz * (1.0 / 9 + zz * (1.0 / 11 + zz / 13)))));
    return max(x, 0.0) + 2.0 * z * series;
}
