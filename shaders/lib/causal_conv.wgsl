// The causal depthwise convolution and the SiLU that come before a recurrence. It takes CHANNELS columns of the input
// projection, from FIRST_CHANNEL on.

import constants::{CHANNELS, CONV_KERNEL, FIRST_CHANNEL, INPUT_STRIDE};
import package::lib::math::silu;
import package::lib::step::Span;

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, INPUT_STRIDE]
// The layer's small parameters. They start with the weights, [CONV_KERNEL, CHANNELS], and the bias if there is one.
@group(0) @binding(2) var<storage> table: array<f32>;
@group(0) @binding(3) var<storage, read_write> conv_state: array<f32>; // [state slots, CONV_KERNEL − 1, CHANNELS]

// Returns one input of the convolution. Rows count from the start of the convolution state, which holds the CONV_KERNEL
// − 1 rows before the span. Both buffers are read, since a branch would make each load wait for the one before.
fn conv_input(span: Span, row: u32, channel: u32) -> f32 {
    let step_row = span.first_row + max(row, CONV_KERNEL - 1) - (CONV_KERNEL - 1);
    let from_input = input[step_row * INPUT_STRIDE + FIRST_CHANNEL + channel];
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
    @if(CONV_BIAS) window.bias = table[CONV_KERNEL * CHANNELS + channel];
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
