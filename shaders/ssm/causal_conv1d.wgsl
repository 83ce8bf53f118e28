// Mamba-2's convolution for many rows. A thread makes one channel of one row.

import constants::{CHANNEL_QUADS, THREADS};
import package::lib::mamba::{CHANNELS, convolved, save_history, window_of};
import package::lib::step::batch;

@group(0) @binding(5) var<storage, read_write> channels: array<f32>; // [rows, 4 * CHANNEL_QUADS]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let span = batch.spans[batch.rows[id.y].span];
    if id.x < CHANNELS {
        channels[id.y * 4 * CHANNEL_QUADS + id.x] = convolved(window_of(span, id.y - span.first_row, id.x));
        if id.y == span.first_row {
            save_history(span, id.x);
        }
    }
}
