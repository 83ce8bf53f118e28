// Rejection sampling for speculative decoding, after Leviathan, Kalman and Matias, "Fast Inference from Transformers
// via Speculative Decoding" (2023). With p the target's distribution and q the draft's, a draft token is accepted with
// probability min(1, p / q). Otherwise a token is sampled from the residual distribution max(p − q, 0). The result
// replaces the target's own sample. A workgroup handles one sample.
//
// For a draft token that was chosen deterministically, the target's own sample already has the right distribution.

import constants::{THREADS, VEC4S};
import package::lib::gumbel_max::{NO_CANDIDATE, argmax_of, uniform_noise, vec4_gumbel_max, workgroup_argmax};
import package::lib::math::NEG_INF;
import package::lib::step::{SAMPLE_WEIGHED, SampleParams, TOKEN_NONE, batch, recent_index};
import package::lib::truncation::{Truncation, probabilities};

@group(0) @binding(1) var<storage> all_scores: array<vec4<f32>>; // [score rows, VEC4S]
@group(0) @binding(2) var<storage> truncations: array<Truncation>; // [score rows]
@group(0) @binding(3) var<storage> recent_tokens: array<u32>; // [sequence slots, RECENT_TOKENS]
@group(0) @binding(4) var<storage, read_write> sampled_tokens: array<u32>; // [samples]

fn probabilities_in(slot: u32, vec4_idx: u32) -> vec4<f32> {
    return probabilities(truncations[slot], all_scores[slot * VEC4S + vec4_idx]);
}

// Samples from max(p − q, 0). Every thread must call this.
fn sample_residual(params: SampleParams, thread: u32) -> u32 {
    var own = NO_CANDIDATE;
    for (var vec4_idx = thread; vec4_idx < VEC4S; vec4_idx += THREADS) {
        let residual = probabilities_in(params.score_row, vec4_idx) - probabilities_in(params.score_row + 1, vec4_idx);
        if any(residual > vec4(0.0)) {
            own = argmax_of(own,
                vec4_gumbel_max(params, vec4_idx, select(vec4(NEG_INF), log(residual), residual > vec4(0.0))));
        }
    }
    return workgroup_argmax(thread, own).token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let params = batch.samples[group.x];
    // The draft's scores are in the row after the target's.
    let both_known = truncations[params.score_row].max_prob > 0.0 && truncations[params.score_row + 1].max_prob > 0.0;
    if (params.flags & SAMPLE_WEIGHED) == 0 || !both_known {
        return;
    }
    let draft_token = recent_tokens[recent_index(params.sequence_slot, params.position)];
    let p = probabilities_in(params.score_row, draft_token / 4)[draft_token % 4];
    let q = probabilities_in(params.score_row + 1, draft_token / 4)[draft_token % 4];
    var token = draft_token;
    // Index VEC4S lies past the vocabulary, so this random number is independent of every token's noise.
    if uniform_noise(params, VEC4S).x * q >= p {
        token = sample_residual(params, thread);
    }
    // Where p and q differ only by rounding, the residual may be empty. The target's own sample then stands.
    if thread == 0 && token != TOKEN_NONE {
        sampled_tokens[group.x] = token;
    }
}
