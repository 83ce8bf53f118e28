// The first pass of sampling. It turns logits into scores with the logit bias, the penalties, the temperature and the
// grammar's mask. It then finds the maximum, the softmax denominator and the Gumbel-max sample of each chunk of the
// vocabulary, for `sample_token`. A workgroup handles one chunk of one sample.

import constants::{THREADS, VEC4S, VOCABULARY};
import package::lib::grid::unfold_group;
import package::lib::gumbel_max::{
    CHUNKS, ChunkStats, IN_PROMPT, is_penalised, tokens_of, vec4_gumbel_max, workgroup_argmax,
};
import package::lib::math::{NEG_INF, max_of, sum_of};
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::step::{SAMPLE_BIASED, SAMPLE_MASKED, SampleParams, batch, recent_index};

@group(0) @binding(1) var<storage> logits: array<vec4<f32>>; // [logit rows, VEC4S]
@group(0) @binding(2) var<storage> token_counts: array<vec4<u32>>; // [table rows, VEC4S]
@group(0) @binding(3) var<storage, read_write> chunks: array<ChunkStats>; // [samples, CHUNKS]
@group(0) @binding(4) var<storage> biases: array<vec4<f32>>; // [table rows, VEC4S]
@group(0) @binding(5) var<storage> masks: array<u32>; // [samples, VEC4S / 8]: one bit for each token
@group(0) @binding(6) var<storage, read_write> all_scores: array<vec4<f32>>; // [score rows, VEC4S]
@group(0) @binding(7) var<storage> recent_tokens: array<u32>; // [sequence slots, RECENT_TOKENS]

fn processed_logits(params: SampleParams, vec4_idx: u32) -> vec4<f32> {
    var scores = logits[params.output * VEC4S + vec4_idx];
    if (params.flags & SAMPLE_BIASED) != 0 {
        scores += biases[params.table_row * VEC4S + vec4_idx];
    }
    if is_penalised(params) {
        var counts = token_counts[params.table_row * VEC4S + vec4_idx];
        // The draft tokens before this position are not in the counts yet.
        for (var position = params.position - params.drafts_before; position < params.position; position++) {
            counts +=
                vec4<u32>(tokens_of(vec4_idx) == vec4(recent_tokens[recent_index(params.sequence_slot, position)]));
        }
        let in_completion = vec4<f32>(counts & vec4(~IN_PROMPT));
        let penalised =
            select(scores / params.repetition_penalty, scores * params.repetition_penalty, scores < vec4(0.0));
        scores = select(scores, penalised, counts != vec4(0u));
        scores -= params.presence_penalty * min(in_completion, vec4(1.0)) + params.frequency_penalty * in_completion;
    }
    return scores / select(1.0, params.temperature, params.temperature > 0.0);
}

fn allowed(params: SampleParams, index: u32, vec4_idx: u32) -> vec4<bool> {
    var bits = 15u;
    if (params.flags & SAMPLE_MASKED) != 0 {
        bits = masks[(index * VEC4S + vec4_idx) / 8] >> (4 * (vec4_idx % 8));
    }
    return ((vec4(bits) & vec4(1u, 2u, 4u, 8u)) != vec4(0u)) & (tokens_of(vec4_idx) < vec4(VOCABULARY));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) folded: vec3<u32>, thread: Thread) {
    let group = unfold_group(folded);
    @if(FOLD_X) if group.x >= CHUNKS {
        return;
    }
    let params = batch.samples[group.y];
    let vec4_idx = group.x * THREADS + thread.index;
    var scores = vec4(NEG_INF);
    if vec4_idx < VEC4S {
        scores = select(scores, processed_logits(params, vec4_idx), allowed(params, group.y, vec4_idx));
        all_scores[params.score_row * VEC4S + vec4_idx] = scores;
    }
    let max_score = workgroup_max(thread, max_of(scores));
    let exp_sum = workgroup_sum(thread, sum_of(exp(scores - max_score)));
    let sampled = workgroup_argmax(thread.index, vec4_gumbel_max(params, vec4_idx, scores));
    if thread.index == 0 {
        chunks[group.y * CHUNKS + group.x] = ChunkStats(max_score, exp_sum, sampled);
    }
}
