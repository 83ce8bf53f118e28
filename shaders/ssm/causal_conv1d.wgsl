// The causal depthwise convolution and its SiLU, for a step of many rows. It also saves the convolution state. A thread
// computes one channel of one row.

import constants::{CHANNELS, CHANNEL_VEC4S, THREADS};
import package::lib::causal_conv::{conv_silu, load_conv_window, save_conv_state};
import package::lib::step::{batch, prefill_row};

@group(0) @binding(5) var<storage, read_write> channels: array<f32>; // [rows, 4 * CHANNEL_VEC4S]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    @if(PREFILL_ONLY) let row = prefill_row(id.y);
    @else let row = id.y;
    let span = batch.spans[batch.rows[row].span];
    if id.x < CHANNELS {
        channels[row * 4 * CHANNEL_VEC4S + id.x] = conv_silu(load_conv_window(span, row - span.first_row, id.x));
        if row == span.first_row {
            save_conv_state(span, id.x);
        }
    }
}
