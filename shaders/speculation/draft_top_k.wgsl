// Lists the CANDIDATES most likely tokens of each sample's logits, for a block draft. If rejection sampling will need
// the draft's probabilities, it also sets every score to NEG_INF; `block_draft_sampling` then fills in the candidates'
// scores. A workgroup handles one sample.
//
// Each thread keeps the best remaining token of its part of the vocabulary. After each pick, only the part that the
// token came from is searched again.

import constants::{CANDIDATES, THREADS, VEC4S};
import package::lib::gumbel_max::{ABOVE_ALL, Candidate, NO_CANDIDATE, argmax_of, vec4_next_best, workgroup_argmax};
import package::lib::math::NEG_INF;
import package::lib::step::{SAMPLE_WEIGHED, batch};

@group(0) @binding(1) var<storage> logits: array<vec4<f32>>; // [logit rows, VEC4S]
@group(0) @binding(2) var<storage, read_write> candidates: array<Candidate>; // [samples, CANDIDATES]
@group(0) @binding(3) var<storage, read_write> all_scores: array<vec4<f32>>; // [score rows, VEC4S]

fn best_after(previous: Candidate, output: u32, first_vec4: u32, vec4_step: u32) -> Candidate {
    var best = NO_CANDIDATE;
    for (var vec4_idx = first_vec4; vec4_idx < VEC4S; vec4_idx += vec4_step) {
        best = argmax_of(best, vec4_next_best(previous, vec4_idx, logits[output * VEC4S + vec4_idx]));
    }
    return best;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let params = batch.samples[group.x];
    var own = best_after(ABOVE_ALL, params.output, thread, THREADS);
    for (var rank = 0u; rank < CANDIDATES; rank++) {
        let best = workgroup_argmax(thread, own);
        let owner = best.token / 4 % THREADS;
        let next =
            workgroup_argmax(thread, best_after(best, params.output, owner + thread * THREADS, THREADS * THREADS));
        if thread == owner {
            own = next;
            candidates[group.x * CANDIDATES + rank] = best;
        }
    }
    if (params.flags & SAMPLE_WEIGHED) != 0 {
        for (var vec4_idx = thread; vec4_idx < VEC4S; vec4_idx += THREADS) {
            all_scores[params.score_row * VEC4S + vec4_idx] = vec4(NEG_INF);
        }
    }
}
