// C_t · B_s for each row t and each row s up to it in its chunk, which all heads of a group share. A thread makes one.

import constants::{CHANNEL_QUADS, GROUPS, STATE_SIZE, THREADS};
import package::lib::mamba::{CHUNK, first_b, first_c};
import package::lib::step::batch;

@group(0) @binding(5) var<storage> channels: array<vec4<f32>>; // [rows, CHANNEL_QUADS]
@group(0) @binding(6) var<storage, read_write> overlaps: array<f32>; // [rows, GROUPS, CHUNK]

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let group = id.x / CHUNK;
    let earlier = id.y - (id.y - batch.spans[batch.rows[id.y].span].first_row) % CHUNK + id.x % CHUNK;
    if group >= GROUPS {
        return;
    }
    var sum = 0.0;
    if earlier <= id.y {
        let c = id.y * CHANNEL_QUADS + first_c(group) / 4;
        let b = earlier * CHANNEL_QUADS + first_b(group) / 4;
        for (var quad = 0u; quad < STATE_SIZE / 4; quad++) {
            sum += dot(channels[c + quad], channels[b + quad]);
        }
    }
    overlaps[id.y * GROUPS * CHUNK + id.x] = sum;
}
