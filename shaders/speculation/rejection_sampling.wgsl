// The rejection rule of Leviathan, Kalman and Matias, "Fast Inference from Transformers via Speculative Decoding"
// (2023). A proposal that was drawn from q replaces the target's draw with probability min(1, p / q); otherwise a draw
// from max(p − q, 0) does. A workgroup has one draw.
//
// For a proposal that was certain, the target's own draw is that rule's outcome already.

import constants::{QUADS, THREADS};
import package::lib::truncation::{Law, probabilities};
import package::lib::math::LOWEST;
import package::lib::gumbel_max::{NOBODY, chances, faster, quad_winner, workgroup_winner};
import package::lib::step::{DRAW_WEIGHED, Draw, MAX_ROUND_ROWS, TOKEN_NONE, batch, recent_index};

@group(0) @binding(1) var<storage> all_scores: array<vec4<f32>>; // [slots, QUADS]
@group(0) @binding(2) var<storage> laws: array<Law>; // [slots]
@group(0) @binding(3) var<storage> recent: array<u32>; // [seats, RECENT_TOKENS]
@group(0) @binding(4) var<storage, read_write> drawn: array<u32>; // [draws]

fn probabilities_in(slot: u32, quad: u32) -> vec4<f32> {
    return probabilities(laws[slot], all_scores[slot * QUADS + quad]);
}

// Every thread must call this.
fn draw_from_excess(draw: Draw, thread: u32) -> u32 {
    var own = NOBODY;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        let excess = probabilities_in(draw.slot, quad) - probabilities_in(draw.slot + MAX_ROUND_ROWS, quad);
        if any(excess > vec4(0.0)) {
            own = faster(own, quad_winner(draw, quad, select(vec4(LOWEST), log(excess), excess > vec4(0.0))));
        }
    }
    return workgroup_winner(thread, own).token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let draw = batch.draws[group.x];
    let both_known = laws[draw.slot].peak > 0.0 && laws[draw.slot + MAX_ROUND_ROWS].peak > 0.0;
    if (draw.flags & DRAW_WEIGHED) == 0 || !both_known {
        return;
    }
    let proposal = recent[recent_index(draw.seat, draw.position)];
    let p = probabilities_in(draw.slot, proposal / 4)[proposal % 4];
    let q = probabilities_in(draw.slot + MAX_ROUND_ROWS, proposal / 4)[proposal % 4];
    // No token has this quad's noise.
    var token = proposal;
    if chances(draw, QUADS).x * q >= p {
        token = draw_from_excess(draw, thread);
    }
    // Where p and q differ only by rounding there may be no excess, and the target's own draw stands.
    if thread == 0 && token != TOKEN_NONE {
        drawn[group.x] = token;
    }
}
