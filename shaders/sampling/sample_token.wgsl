// The second pass of sampling: top-k, top-p and min-p, without a sort. A workgroup handles one sample.
//
// It takes the best of the chunks' Gumbel-max samples. Most often the filters keep that token, which one pass over the
// scores shows. Otherwise it tries the best of the likelier tokens in the same way, a few times. At last it finds the
// filters' threshold by radix select, and takes the Gumbel-max again over the tokens that remain. All three give the
// same token.

import constants::{CHUNK_VEC4S, THREADS, VEC4S};
import package::lib::broadcast::workgroup_broadcast;
import package::lib::gumbel_max::{
    CHUNKS, ChunkStats, NO_CANDIDATE, argmax_of, is_penalised, vec4_gumbel_max, workgroup_argmax,
};
import package::lib::math::NEG_INF;
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::step::{
    SAMPLE_PROPOSES, SAMPLE_VERIFIES, SAMPLE_WEIGHED, SampleParams, TOKEN_NONE, batch, recent_index,
};
import package::lib::truncation::{GAP_UNITS_PER_NAT, MAX_GAP, Truncation, quantized_gaps};

@group(0) @binding(1) var<storage> all_scores: array<vec4<f32>>; // [score rows, VEC4S]
@group(0) @binding(2) var<storage> chunks: array<ChunkStats>; // [samples, CHUNKS]
@group(0) @binding(3) var<storage, read_write> token_counts: array<u32>; // [table rows, 4 * VEC4S]
@group(0) @binding(4) var<storage, read_write> recent_tokens: array<u32>; // [sequence slots, RECENT_TOKENS]
@group(0) @binding(5) var<storage, read_write> sampled_tokens: array<u32>; // [samples]
@group(0) @binding(6) var<storage, read_write> truncations: array<Truncation>; // [score rows]

// Probability mass is in fixed point, so that atomics can add it. This value stands for 1.
const TOTAL_MASS = 2147483648.0;
// So many tokens are tried before the threshold is searched for.
const TRIES = 3u;

var<workgroup> sh_bins: array<atomic<u32>, 256>;
var<workgroup> sh_mass: atomic<u32>;

struct ScoreRow {
    first_vec4: u32,
    first_chunk: u32,
    max_score: f32,
}

fn gaps(row: ScoreRow, scores: vec4<f32>) -> vec4<u32> {
    return quantized_gaps(row.max_score, scores);
}

// Returns whether any token in the chunk of this vec4 is within the threshold.
fn chunk_has_kept_token(row: ScoreRow, vec4_idx: u32, max_gap: u32) -> bool {
    return gaps(row, vec4(chunks[row.first_chunk + vec4_idx / CHUNK_VEC4S].max_score)).x <= max_gap;
}

// Returns four scores, with NEG_INF for the tokens that the threshold excludes.
fn kept_scores(row: ScoreRow, vec4_idx: u32, max_gap: u32) -> vec4<f32> {
    let scores = all_scores[row.first_vec4 + vec4_idx];
    return select(vec4(NEG_INF), scores, gaps(row, scores) <= vec4(max_gap));
}

// Returns four tokens' probability masses. They are integers, so that their sum is the same in any order.
fn masses(row: ScoreRow, scores: vec4<f32>, max_mass: f32) -> vec4<u32> {
    return vec4<u32>(max_mass * exp(scores - row.max_score) + 0.5);
}

// Returns the mass of the tokens within the threshold. Every thread must call this.
fn mass_within(row: ScoreRow, thread: u32, max_gap: u32, max_mass: f32) -> u32 {
    workgroupBarrier();
    atomicStore(&sh_mass, 0u);
    workgroupBarrier();
    for (var vec4_idx = thread; vec4_idx < VEC4S; vec4_idx += THREADS) {
        if chunk_has_kept_token(row, vec4_idx, max_gap) {
            atomicAdd(&sh_mass, dot(masses(row, kept_scores(row, vec4_idx, max_gap), max_mass), vec4(1u)));
        }
    }
    workgroupBarrier();
    return atomicLoad(&sh_mass);
}

// Returns the smallest threshold that keeps `goal`, found a byte at a time. A token counts as its mass (top-p) or, if
// `max_mass` is 0, as 1 (top-k).
fn radix_select(row: ScoreRow, thread: u32, goal: u32, max_mass: f32) -> u32 {
    var max_gap = MAX_GAP;
    var missing = goal;
    for (var byte = 0u; byte < 3; byte++) {
        let shift = 16 - 8 * byte;
        for (var bin = thread; bin < 256; bin += THREADS) {
            atomicStore(&sh_bins[bin], 0u);
        }
        workgroupBarrier();
        for (var vec4_idx = thread; vec4_idx < VEC4S; vec4_idx += THREADS) {
            if chunk_has_kept_token(row, vec4_idx, max_gap) {
                let scores = all_scores[row.first_vec4 + vec4_idx];
                let bins = gaps(row, scores) >> vec4(shift);
                let counts = select(masses(row, scores, max_mass), vec4(1u), max_mass == 0.0);
                for (var lane = 0u; lane < 4; lane++) {
                    if bins[lane] / 256 == (max_gap >> shift) / 256 {
                        atomicAdd(&sh_bins[bins[lane] % 256], counts[lane]);
                    }
                }
            }
        }
        workgroupBarrier();
        var bin = 0u;
        if thread == 0 {
            for (; bin < 255 && atomicLoad(&sh_bins[bin]) < missing; bin++) {
                missing -= atomicLoad(&sh_bins[bin]);
            }
        }
        let found = workgroup_broadcast(thread == 0, vec2(max_gap - ((255 - bin) << shift), missing));
        max_gap = found.x;
        missing = found.y;
    }
    return max_gap;
}

// Returns the most likely token's part of TOTAL_MASS, before truncation.
fn max_mass_of(row: ScoreRow, thread: Thread) -> f32 {
    var own_mass = 0.0;
    for (var chunk = thread.index; chunk < CHUNKS; chunk += THREADS) {
        own_mass +=
            chunks[row.first_chunk + chunk].exp_sum * exp(chunks[row.first_chunk + chunk].max_score - row.max_score);
    }
    return TOTAL_MASS / workgroup_sum(thread, own_mass);
}

fn min_p_threshold(params: SampleParams) -> u32 {
    if params.min_p > 0.0 {
        return min(MAX_GAP, u32(max(-log(params.min_p), 0.0) * GAP_UNITS_PER_NAT));
    }
    return MAX_GAP;
}

fn truncation_threshold(params: SampleParams, row: ScoreRow, thread: u32, max_mass: f32) -> u32 {
    var max_gap = MAX_GAP;
    if params.top_k > 0 {
        max_gap = radix_select(row, thread, params.top_k, 0.0);
    }
    if params.top_p < 1.0 {
        var kept_mass = TOTAL_MASS;
        if params.top_k > 0 {
            kept_mass = f32(mass_within(row, thread, max_gap, max_mass));
        }
        max_gap = min(max_gap, radix_select(row, thread, u32(params.top_p * kept_mass), max_mass));
    }
    return min(max_gap, min_p_threshold(params));
}

// Returns a token's gap as a uniform value. Every thread must call this.
fn gap_of(row: ScoreRow, thread: u32, token: u32) -> u32 {
    // Only scores that are not finite can leave no token, and then no token is likelier.
    var gap = 0u;
    if token != TOKEN_NONE {
        gap = gaps(row, all_scores[row.first_vec4 + token / 4])[token % 4];
    }
    return workgroup_broadcast(thread == 0, vec2(gap, 0u)).x;
}

// Returns whether the filters keep a token with this gap, which is not 0. They do unless the likelier tokens already
// reach the goal of top-k or of top-p, of which only one may be set. Every thread must call this.
fn is_kept(params: SampleParams, row: ScoreRow, thread: u32, gap: u32, max_mass: f32) -> bool {
    workgroupBarrier();
    atomicStore(&sh_mass, 0u);
    workgroupBarrier();
    var own = vec4(0u);
    for (var vec4_idx = thread; vec4_idx < VEC4S; vec4_idx += THREADS) {
        let scores = all_scores[row.first_vec4 + vec4_idx];
        let counts = select(masses(row, scores, max_mass), vec4(1u), params.top_k > 0);
        own += select(vec4(0u), counts, gaps(row, scores) < vec4(gap));
    }
    atomicAdd(&sh_mass, dot(own, vec4(1u)));
    workgroupBarrier();
    let goal = select(u32(params.top_p * TOTAL_MASS), params.top_k, params.top_k > 0);
    let is_within_goal = atomicLoad(&sh_mass) < goal || (params.top_k == 0 && params.top_p >= 1.0);
    return workgroup_broadcast(thread == 0, vec2(u32(is_within_goal && gap <= min_p_threshold(params)), 0u)).x != 0;
}

// Returns the Gumbel-max of the tokens within the threshold. Every thread must call this.
fn sample_within(params: SampleParams, row: ScoreRow, thread: u32, max_gap: u32) -> u32 {
    var own = NO_CANDIDATE;
    for (var vec4_idx = thread; vec4_idx < VEC4S; vec4_idx += THREADS) {
        if chunk_has_kept_token(row, vec4_idx, max_gap) {
            own = argmax_of(own, vec4_gumbel_max(params, vec4_idx, kept_scores(row, vec4_idx, max_gap)));
        }
    }
    return workgroup_argmax(thread, own).token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let params = batch.samples[group.x];
    var own_best = NEG_INF;
    var own_sample = NO_CANDIDATE;
    for (var chunk = thread.index; chunk < CHUNKS; chunk += THREADS) {
        own_best = max(own_best, chunks[group.x * CHUNKS + chunk].max_score);
        own_sample = argmax_of(own_sample, chunks[group.x * CHUNKS + chunk].sampled);
    }
    let row = ScoreRow(params.score_row * VEC4S, group.x * CHUNKS, workgroup_max(thread, own_best));
    var token = workgroup_argmax(thread.index, own_sample).token;

    let is_filtered = params.top_k > 0 || params.top_p < 1.0 || params.min_p > 0.0;
    let needs_probs = (params.flags & SAMPLE_WEIGHED) != 0;
    var truncation = Truncation(row.max_score, MAX_GAP, 0.0);
    if token != TOKEN_NONE && (is_filtered || needs_probs) {
        // The most likely token passes every filter.
        var gap = gap_of(row, thread.index, token);
        var may_be_excluded = is_filtered && gap > 0;
        if may_be_excluded || needs_probs {
            let max_mass = max_mass_of(row, thread);
            // Top-p after top-k needs the threshold of top-k.
            let may_try = !needs_probs && (params.top_k == 0 || params.top_p >= 1.0);
            for (var tries = 0u; tries < TRIES && may_try && may_be_excluded; tries++) {
                may_be_excluded = !is_kept(params, row, thread.index, gap, max_mass);
                if may_be_excluded {
                    token = sample_within(params, row, thread.index, min(gap - 1, min_p_threshold(params)));
                    gap = gap_of(row, thread.index, token);
                    may_be_excluded = gap > 0;
                }
            }
            if may_be_excluded || needs_probs {
                truncation.max_gap = truncation_threshold(params, row, thread.index, max_mass);
                truncation.max_prob = max_mass / TOTAL_MASS;
            }
            if needs_probs && is_filtered {
                truncation.max_prob = max_mass / f32(mass_within(row, thread.index, truncation.max_gap, max_mass));
            }
        }
        if may_be_excluded {
            token = sample_within(params, row, thread.index, truncation.max_gap);
        }
    }

    if thread.index == 0 {
        sampled_tokens[group.x] = token;
        truncations[params.score_row] = truncation;
        if (params.flags & SAMPLE_PROPOSES) != 0 {
            // A draft model that finds no token must not fail the request, so it proposes token 0.
            recent_tokens[recent_index(params.sequence_slot, params.position)] = select(token, 0, token == TOKEN_NONE);
        } else if (params.flags & SAMPLE_VERIFIES) == 0 {
            recent_tokens[recent_index(params.sequence_slot, params.position)] = token;
            if token != TOKEN_NONE && is_penalised(params) {
                token_counts[params.table_row * 4 * VEC4S + token] += 1;
            }
        }
    }
}
