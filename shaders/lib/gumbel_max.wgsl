// Sampling by the Gumbel-max trick: the argmax of score + Gumbel noise is a sample from the softmax of the scores.
//
// The noise depends only on the seed, the position and the token, and so not on the batch. An argmax over a subset of
// the tokens samples from just that subset, which is how top-k, top-p and min-p are applied.

import constants::{CHUNK_VEC4S, THREADS, VEC4S, VOCABULARY};
import package::lib::broadcast::workgroup_broadcast;
import package::lib::math::NEG_INF;
import package::lib::random::hash;
import package::lib::step::{SampleParams, TOKEN_NONE};

// The vocabulary is cut into chunks, of one vec4 for each thread of `process_logits`.
const CHUNKS = (VEC4S + CHUNK_VEC4S - 1) / CHUNK_VEC4S;
// In a token's count for the penalties, this bit says that the prompt has the token. The other bits count its uses in
// the completion.
const IN_PROMPT = 0x80000000u;

struct Candidate {
    perturbed: f32, // the score, plus Gumbel noise when sampling
    token: u32,
}

// NO_CANDIDATE loses to every token, and ABOVE_ALL beats every token.
const NO_CANDIDATE = Candidate(NEG_INF, TOKEN_NONE);
const ABOVE_ALL = Candidate(-NEG_INF, VOCABULARY);

// What `process_logits` found in one chunk of the vocabulary.
struct ChunkStats {
    max_score: f32,
    exp_sum: f32, // Σ e^(score − max_score)
    sampled: Candidate,
}

var<workgroup> sh_candidates: array<Candidate, THREADS>;

fn tokens_of(vec4_idx: u32) -> vec4<u32> {
    return 4 * vec4_idx + vec4(0u, 1u, 2u, 3u);
}

fn is_penalised(params: SampleParams) -> bool {
    return params.repetition_penalty != 1.0 || params.presence_penalty != 0.0 || params.frequency_penalty != 0.0;
}

// Returns a uniform number from 0 to 1 for each of four tokens.
fn uniform_noise(params: SampleParams, vec4_idx: u32) -> vec4<f32> {
    return (vec4<f32>(hash(vec4(vec4_idx, params.position, params.seed_low, params.seed_high))) + 0.5) / 4294967296.0;
}

fn gumbel_noise(params: SampleParams, vec4_idx: u32) -> vec4<f32> {
    let u = uniform_noise(params, vec4_idx);
    // This is the series of −log(1 − u). Small values of u give the largest noise, and there `log` is too coarse.
    let series = u * (1.0 + u * (0.5 + u * (1.0 / 3 + u * 0.25)));
    return -log(select(-log(max(1.0 - u, vec4(1e-9))), series, u < vec4(0.03)));
}

// Returns the better of two candidates. A tie goes to the lower token id.
fn argmax_of(one: Candidate, other: Candidate) -> Candidate {
    if other.perturbed > one.perturbed || (other.perturbed == one.perturbed && other.token < one.token) {
        return other;
    }
    return one;
}

// Returns the best of four tokens among those that rank below `previous`.
fn vec4_next_best(previous: Candidate, vec4_idx: u32, perturbed: vec4<f32>) -> Candidate {
    var best = NO_CANDIDATE;
    @unroll for (var lane = 0u; lane < 4; lane++) {
        let candidate = Candidate(perturbed[lane], 4 * vec4_idx + lane);
        if candidate.token < VOCABULARY && argmax_of(previous, candidate).token != candidate.token {
            best = argmax_of(best, candidate);
        }
    }
    return best;
}

// Returns the Gumbel-max of four tokens or, at temperature 0, their argmax. Excluded tokens have the score NEG_INF.
fn vec4_gumbel_max(params: SampleParams, vec4_idx: u32, scores: vec4<f32>) -> Candidate {
    var perturbed = scores;
    if params.temperature > 0.0 {
        perturbed += gumbel_noise(params, vec4_idx);
    }
    var best = NO_CANDIDATE;
    @unroll for (var lane = 0u; lane < 4; lane++) {
        if scores[lane] > NEG_INF {
            best = argmax_of(best, Candidate(perturbed[lane], 4 * vec4_idx + lane));
        }
    }
    return best;
}

// Returns the best of all threads' candidates, to every thread. Every thread must call this.
fn workgroup_argmax(thread: u32, own: Candidate) -> Candidate {
    sh_candidates[thread] = own;
    for (var stride = THREADS / 4; stride > 0; stride /= 4) {
        workgroupBarrier();
        if thread < stride {
            let low = argmax_of(sh_candidates[thread], sh_candidates[thread + stride]);
            let high = argmax_of(sh_candidates[thread + 2 * stride], sh_candidates[thread + 3 * stride]);
            sh_candidates[thread] = argmax_of(low, high);
        }
    }
    // The first thread wrote the first candidate itself.
    var best = own;
    if thread == 0 {
        best = sh_candidates[0];
    }
    let words = workgroup_broadcast(thread == 0, vec2(bitcast<u32>(best.perturbed), best.token));
    return Candidate(bitcast<f32>(words.x), words.y);
}
