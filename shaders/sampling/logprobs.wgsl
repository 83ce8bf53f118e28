// The log-probability of one token and of the most likely tokens (top_logprobs), under the model's unprocessed logits.
// A workgroup answers one request.

import constants::{MAX_ALTERNATIVES, QUADS, THREADS, VOCABULARY};
import package::lib::gumbel_max::{
    ABOVE_ALL, Candidate, NO_CANDIDATE, argmax_of, tokens_of, vec4_next_best, workgroup_argmax,
};
import package::lib::math::{NEG_INF, max_of, sum_of};
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::step::TOKEN_FED;

// The sampler in `src/kernels/` has the same two structs, and documents their fields.
struct LogprobRequest {
    output: u32,
    token: u32,
    draw: u32,
    top_logprobs: u32,
}

struct LogprobResult {
    chosen: f32,
    tokens: array<u32, MAX_ALTERNATIVES>,
    logprobs: array<f32, MAX_ALTERNATIVES>,
}

@group(0) @binding(1) var<storage> logits: array<vec4<f32>>; // [logit rows, QUADS]
@group(0) @binding(2) var<storage> inquiries: array<LogprobRequest>; // [requests]
@group(0) @binding(3) var<storage> drawn: array<u32>; // [samples]
@group(0) @binding(4) var<storage, read_write> answers: array<LogprobResult>; // [requests]

fn logits_at(output: u32, vec4_idx: u32) -> vec4<f32> {
    return select(vec4(NEG_INF), logits[output * QUADS + vec4_idx], tokens_of(vec4_idx) < vec4(VOCABULARY));
}

// Returns log Σ e^logit over one row.
fn log_sum_exp(output: u32, thread: Thread) -> f32 {
    var own_best = NEG_INF;
    for (var vec4_idx = thread.index; vec4_idx < QUADS; vec4_idx += THREADS) {
        own_best = max(own_best, max_of(logits_at(output, vec4_idx)));
    }
    let best = workgroup_max(thread, own_best);
    var own_sum = 0.0;
    for (var vec4_idx = thread.index; vec4_idx < QUADS; vec4_idx += THREADS) {
        own_sum += sum_of(exp(logits_at(output, vec4_idx) - best));
    }
    return best + log(workgroup_sum(thread, own_sum));
}

// Returns the most likely token among those that rank below `previous`. Every thread must call this.
fn next_best(output: u32, previous: Candidate, thread: u32) -> Candidate {
    var own = NO_CANDIDATE;
    for (var vec4_idx = thread; vec4_idx < QUADS; vec4_idx += THREADS) {
        own = argmax_of(own, vec4_next_best(previous, vec4_idx, logits_at(output, vec4_idx)));
    }
    return workgroup_argmax(thread, own);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let request = inquiries[group.x];
    let offset = log_sum_exp(request.output, thread);
    if thread.index == 0 {
        // A sample that failed or was rejected left no valid token id, hence the clamp.
        let token = min(select(request.token, drawn[request.draw], request.token == TOKEN_FED), VOCABULARY - 1);
        answers[group.x].chosen = logits[request.output * QUADS + token / 4][token % 4] - offset;
    }
    var previous = ABOVE_ALL;
    for (var rank = 0u; rank < request.top_logprobs; rank++) {
        previous = next_best(request.output, previous, thread.index);
        if thread.index == 0 {
            answers[group.x].tokens[rank] = previous.token;
            answers[group.x].logprobs[rank] = previous.perturbed - offset;
        }
    }
}
