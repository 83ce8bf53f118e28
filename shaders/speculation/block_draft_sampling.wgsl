// Picks a block's proposals one after the other. Each is drawn from its candidates, whose logits are raised by how well
// they follow the token before. A workgroup has one sequence's draws, starting at its first.

import constants::{CANDIDATES, PROJECTED_QUADS, QUADS, RANK_QUADS, THREADS, VOCABULARY};
import package::lib::truncation::{DEEPEST, Law};
import package::lib::math::{LOWEST, sum_of};
import package::lib::gumbel_max::{NOBODY, Runner, faster, gumbel_noise, workgroup_winner};
import package::lib::step::{Draw, batch, recent_index};

@group(0) @binding(1) var<storage> candidates: array<Runner>; // [draws, CANDIDATES]
@group(0) @binding(2) var<storage> projected: array<vec4<f32>>; // [outputs, PROJECTED_QUADS]
@group(0) @binding(3) var<storage> predecessors: array<vec4<f32>>; // [VOCABULARY, RANK_QUADS]
@group(0) @binding(4) var<storage> successors: array<vec4<f32>>; // [VOCABULARY, RANK_QUADS]
@group(0) @binding(5) var<storage, read_write> all_scores: array<f32>; // [slots, 4 * QUADS]
@group(0) @binding(6) var<storage, read_write> laws: array<Law>; // [slots]
@group(0) @binding(7) var<storage, read_write> recent: array<u32>; // [seats, RECENT_TOKENS]

var<workgroup> sh_path_scores: array<f32, CANDIDATES>;

fn affinity(previous: u32, output: u32, token: u32) -> f32 {
    var sums = vec4(0.0);
    for (var quad = 0u; quad < RANK_QUADS; quad++) {
        let context = predecessors[previous * RANK_QUADS + quad] * projected[output * PROJECTED_QUADS + quad];
        sums += context * successors[token * RANK_QUADS + quad];
    }
    return sum_of(sums);
}

// Scores this thread's candidates, and gives the fastest of them.
fn race(draw: Draw, index: u32, previous: u32, thread: u32) -> Runner {
    var own = NOBODY;
    for (var place = thread; place < CANDIDATES; place += THREADS) {
        let candidate = candidates[index * CANDIDATES + place];
        var score = LOWEST;
        if candidate.token < VOCABULARY {
            score = candidate.mark + affinity(previous, draw.output, candidate.token);
            var noise = 0.0;
            if draw.temperature > 0.0 {
                score /= draw.temperature;
                noise = gumbel_noise(draw, candidate.token / 4)[candidate.token % 4];
            }
            all_scores[draw.slot * 4 * QUADS + candidate.token] = score;
            own = faster(own, Runner(score + noise, candidate.token));
        }
        sh_path_scores[place] = score;
    }
    return own;
}

fn law_of_scores() -> Law {
    var best = LOWEST;
    for (var place = 0u; place < CANDIDATES; place++) {
        best = max(best, sh_path_scores[place]);
    }
    var mass = 0.0;
    for (var place = 0u; place < CANDIDATES; place++) {
        mass += exp(sh_path_scores[place] - best);
    }
    return Law(best, DEEPEST, select(0.0, 1.0 / mass, best > LOWEST));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = group.x;
    if batch.draws[first].proposals_before > 0 {
        return;
    }
    var previous = batch.rows[batch.outputs[batch.draws[first].output] - 1].token;
    for (var index = first; batch.draws[index].proposals_before == index - first; index++) {
        let draw = batch.draws[index];
        let winner = workgroup_winner(thread, race(draw, index, previous, thread));
        // A draft that fails must not fail its target.
        previous = select(0, winner.token, winner.token < VOCABULARY);
        if thread == 0 {
            recent[recent_index(draw.seat, draw.position)] = previous;
            laws[draw.slot] = law_of_scores();
        }
        workgroupBarrier();
    }
}
