// The matrix C·Bᵀ of each chunk of Mamba-2's selective scan: C_t · B_s for each row t and each row s ≤ t in its chunk.
// All heads of a group share it. A thread computes one entry, for one row of a prefill span.

import constants::{CHANNEL_VEC4S, GROUPS, STATE_SIZE, THREADS};
import package::lib::mamba::{CHUNK, b_offset, c_offset};
import package::lib::step::{batch, prefill_row};

@group(0) @binding(5) var<storage> channels: array<vec4<f32>>; // [rows, CHANNEL_VEC4S]
@group(0) @binding(6) var<storage, read_write> chunk_cb: array<f32>; // [rows, GROUPS, CHUNK]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let group = id.x / CHUNK;
    let row = prefill_row(id.y);
    let earlier = row - (row - batch.spans[batch.rows[row].span].first_row) % CHUNK + id.x % CHUNK;
    if group >= GROUPS {
        return;
    }
    var sum = 0.0;
    if earlier <= row {
        let c = row * CHANNEL_VEC4S + c_offset(group) / 4;
        let b = earlier * CHANNEL_VEC4S + b_offset(group) / 4;
        for (var vec4_idx = 0u; vec4_idx < STATE_SIZE / 4; vec4_idx++) {
            sum += dot(channels[c + vec4_idx], channels[b + vec4_idx]);
        }
    }
    chunk_cb[row * GROUPS * CHUNK + id.x] = sum;
}
