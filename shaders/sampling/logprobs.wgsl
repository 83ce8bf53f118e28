// The log-probability of one token and of the most likely tokens (top_logprobs), under the model's unprocessed logits.
// A workgroup answers one request.

import constants::{MAX_TOP_LOGPROBS, THREADS, VEC4S, VOCABULARY};
import package::lib::gumbel_max::{
    ABOVE_ALL, Candidate, NO_CANDIDATE, argmax_of, tokens_of, vec4_next_best, workgroup_argmax,
};
import package::lib::math::{NEG_INF, max_of, sum_of};
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::step::TOKEN_PLACEHOLDER;

// The sampler in `src/kernels/` has the same two structs, and documents their fields.
struct LogprobRequest {
    output: u32,
    token: u32,
    sample: u32,
    top_logprobs: u32,
}

struct LogprobResult {
    chosen: f32,
    tokens: array<u32, MAX_TOP_LOGPROBS>,
    logprobs: array<f32, MAX_TOP_LOGPROBS>,
}

@group(0) @binding(1) var<storage> logits: array<vec4<f32>>; // [logit rows, VEC4S]
@group(0) @binding(2) var<storage> requests: array<LogprobRequest>; // [requests]
@group(0) @binding(3) var<storage> sampled_tokens: array<u32>; // [samples]
@group(0) @binding(4) var<storage, read_write> results: array<LogprobResult>; // [requests]

fn logits_at(output: u32, vec4_idx: u32) -> vec4<f32> {
    return select(vec4(NEG_INF), logits[output * VEC4S + vec4_idx], tokens_of(vec4_idx) < vec4(VOCABULARY));
}

// Returns log Σ e^logit over one row.
fn log_sum_exp(output: u32, thread: Thread) -> f32 {
    var own_best = NEG_INF;
    for (var vec4_idx = thread.index; vec4_idx < VEC4S; vec4_idx += THREADS) {
        own_best = max(own_best, max_of(logits_at(output, vec4_idx)));
    }
    let best = workgroup_max(thread, own_best);
    var own_sum = 0.0;
    for (var vec4_idx = thread.index; vec4_idx < VEC4S; vec4_idx += THREADS) {
        own_sum += sum_of(exp(logits_at(output, vec4_idx) - best));
    }
    return best + log(workgroup_sum(thread, own_sum));
}

// Returns the most likely token among those that rank below `previous`. Every thread must call this.
fn next_best(output: u32, previous: Candidate, thread: u32) -> Candidate {
    var own = NO_CANDIDATE;
    for (var vec4_idx = thread; vec4_idx < VEC4S; vec4_idx += THREADS) {
        own = argmax_of(own, vec4_next_best(previous, vec4_idx, logits_at(output, vec4_idx)));
    }
    return workgroup_argmax(thread, own);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let request = requests[group.x];
    let offset = log_sum_exp(request.output, thread);
    if thread.index == 0 {
        // A sample that failed or was rejected left no valid token id, hence the clamp.
        let token = min(select(request.token, sampled_tokens[request.sample], request.token == TOKEN_PLACEHOLDER),
            VOCABULARY - 1);
        results[group.x].chosen = logits[request.output * VEC4S + token / 4][token % 4] - offset;
    }
    var previous = ABOVE_ALL;
    for (var rank = 0u; rank < request.top_logprobs; rank++) {
        previous = next_best(request.output, previous, thread.index);
        if thread.index == 0 {
            results[group.x].tokens[rank] = previous.token;
            results[group.x].logprobs[rank] = previous.perturbed - offset;
        }
    }
}
