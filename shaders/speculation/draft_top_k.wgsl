// Lists the CANDIDATES likeliest tokens of each draw's logits, and rules every token out of its scores for the walk to
// let those back in. A workgroup has one draw.
//
// Each thread keeps the best token left in its share of the vocabulary. Only a winner's share is searched again.

import constants::{CANDIDATES, QUADS, THREADS};
import package::lib::math::LOWEST;
import package::lib::gumbel_max::{NOBODY, Runner, UNBEATEN, faster, quad_runner_up, workgroup_winner};
import package::lib::step::{DRAW_WEIGHED, batch};

@group(0) @binding(1) var<storage> logits: array<vec4<f32>>; // [outputs, QUADS]
@group(0) @binding(2) var<storage, read_write> candidates: array<Runner>; // [draws, CANDIDATES]
@group(0) @binding(3) var<storage, read_write> all_scores: array<vec4<f32>>; // [slots, QUADS]

fn best_after(ahead: Runner, output: u32, first_quad: u32, quad_step: u32) -> Runner {
    var best = NOBODY;
    for (var quad = first_quad; quad < QUADS; quad += quad_step) {
        best = faster(best, quad_runner_up(ahead, quad, logits[output * QUADS + quad]));
    }
    return best;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let draw = batch.draws[group.x];
    var own = best_after(UNBEATEN, draw.output, thread, THREADS);
    for (var place = 0u; place < CANDIDATES; place++) {
        let winner = workgroup_winner(thread, own);
        let share = winner.token / 4 % THREADS;
        let next = workgroup_winner(thread, best_after(winner, draw.output, share + thread * THREADS, THREADS * THREADS));
        if thread == share {
            own = next;
            candidates[group.x * CANDIDATES + place] = winner;
        }
    }
    if (draw.flags & DRAW_WEIGHED) != 0 {
        for (var quad = thread; quad < QUADS; quad += THREADS) {
            all_scores[draw.slot * QUADS + quad] = vec4(LOWEST);
        }
    }
}
