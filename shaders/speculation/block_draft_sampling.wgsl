// Samples the draft tokens of a block draft (DFlash), one after the other. Each is sampled from its candidates from
// `draft_top_k`, whose logits are raised by a low-rank score of how well they follow the previous token. The workgroup
// of a sequence's first sample handles all of that sequence's samples, and the other workgroups return at once.

import constants::{CANDIDATES, PROJECTED_VEC4S, RANK_VEC4S, THREADS, VEC4S, VOCABULARY};
import package::lib::gumbel_max::{Candidate, NO_CANDIDATE, argmax_of, gumbel_noise, workgroup_argmax};
import package::lib::math::{NEG_INF, sum_of};
import package::lib::step::{SampleParams, batch, recent_index};
import package::lib::truncation::{MAX_GAP, Truncation};

@group(0) @binding(1) var<storage> candidates: array<Candidate>; // [samples, CANDIDATES]
@group(0) @binding(2) var<storage> projected: array<vec4<f32>>; // [logit rows, PROJECTED_VEC4S]
@group(0) @binding(3) var<storage> predecessors: array<vec4<f32>>; // [VOCABULARY, RANK_VEC4S]
@group(0) @binding(4) var<storage> successors: array<vec4<f32>>; // [VOCABULARY, RANK_VEC4S]
@group(0) @binding(5) var<storage, read_write> all_scores: array<f32>; // [score rows, 4 * VEC4S]
@group(0) @binding(6) var<storage, read_write> truncations: array<Truncation>; // [score rows]
@group(0) @binding(7) var<storage, read_write> recent_tokens: array<u32>; // [sequence slots, RECENT_TOKENS]

var<workgroup> sh_path_scores: array<f32, CANDIDATES>;

fn affinity(previous: u32, output: u32, token: u32) -> f32 {
    var sums = vec4(0.0);
    for (var vec4_idx = 0u; vec4_idx < RANK_VEC4S; vec4_idx++) {
        let context = predecessors[previous * RANK_VEC4S + vec4_idx] * projected[output * PROJECTED_VEC4S + vec4_idx];
        sums += context * successors[token * RANK_VEC4S + vec4_idx];
    }
    return sum_of(sums);
}

// Scores this thread's candidates, and returns their Gumbel-max.
fn sample_candidates(params: SampleParams, index: u32, previous: u32, thread: u32) -> Candidate {
    var own = NO_CANDIDATE;
    for (var rank = thread; rank < CANDIDATES; rank += THREADS) {
        let candidate = candidates[index * CANDIDATES + rank];
        var score = NEG_INF;
        if candidate.token < VOCABULARY {
            score = candidate.perturbed + affinity(previous, params.output, candidate.token);
            var noise = 0.0;
            if params.temperature > 0.0 {
                score /= params.temperature;
                noise = gumbel_noise(params, candidate.token / 4)[candidate.token % 4];
            }
            all_scores[params.score_row * 4 * VEC4S + candidate.token] = score;
            own = argmax_of(own, Candidate(score + noise, candidate.token));
        }
        sh_path_scores[rank] = score;
    }
    return own;
}

fn candidate_distribution() -> Truncation {
    var max_score = NEG_INF;
    for (var rank = 0u; rank < CANDIDATES; rank++) {
        max_score = max(max_score, sh_path_scores[rank]);
    }
    var exp_sum = 0.0;
    for (var rank = 0u; rank < CANDIDATES; rank++) {
        exp_sum += exp(sh_path_scores[rank] - max_score);
    }
    return Truncation(max_score, MAX_GAP, select(0.0, 1.0 / exp_sum, max_score > NEG_INF));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = group.x;
    if batch.samples[first].drafts_before > 0 {
        return;
    }
    var previous = batch.rows[batch.outputs[batch.samples[first].output] - 1].token;
    for (var index = first; batch.samples[index].drafts_before == index - first; index++) {
        let params = batch.samples[index];
        let sampled = workgroup_argmax(thread, sample_candidates(params, index, previous, thread));
        // A draft model that finds no token must not fail the request, so it proposes token 0.
        previous = select(0, sampled.token, sampled.token < VOCABULARY);
        if thread == 0 {
            recent_tokens[recent_index(params.sequence_slot, params.position)] = previous;
            truncations[params.score_row] = candidate_distribution();
        }
        workgroupBarrier();
    }
}
