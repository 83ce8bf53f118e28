// The log-probability of one token and of the likeliest few, under the model's own logits. A workgroup has one inquiry.

import constants::{MAX_ALTERNATIVES, QUADS, THREADS, VOCABULARY};
import package::lib::math::{LOWEST, max_of, sum_of};
import package::lib::gumbel_max::{NOBODY, Runner, UNBEATEN, faster, quad_runner_up, tokens_of, workgroup_winner};
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::step::TOKEN_FED;

// `kernels/sample.rs` has the same two structs.
struct Inquiry {
    output: u32,
    token: u32,
    draw: u32,
    alternatives: u32,
}

struct Answer {
    chosen: f32,
    tokens: array<u32, MAX_ALTERNATIVES>,
    logprobs: array<f32, MAX_ALTERNATIVES>,
}

@group(0) @binding(1) var<storage> logits: array<vec4<f32>>; // [outputs, QUADS]
@group(0) @binding(2) var<storage> inquiries: array<Inquiry>;
@group(0) @binding(3) var<storage> drawn: array<u32>; // [draws]
@group(0) @binding(4) var<storage, read_write> answers: array<Answer>; // [inquiries]

fn logits_at(output: u32, quad: u32) -> vec4<f32> {
    return select(vec4(LOWEST), logits[output * QUADS + quad], tokens_of(quad) < vec4(VOCABULARY));
}

// log Σ e^logit
fn normaliser(output: u32, thread: Thread) -> f32 {
    var own_best = LOWEST;
    for (var quad = thread.index; quad < QUADS; quad += THREADS) {
        own_best = max(own_best, max_of(logits_at(output, quad)));
    }
    let best = workgroup_max(thread, own_best);
    var own_mass = 0.0;
    for (var quad = thread.index; quad < QUADS; quad += THREADS) {
        own_mass += sum_of(exp(logits_at(output, quad) - best));
    }
    return best + log(workgroup_sum(thread, own_mass));
}

fn runner_up(output: u32, ahead: Runner, thread: u32) -> Runner {
    var own = NOBODY;
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        own = faster(own, quad_runner_up(ahead, quad, logits_at(output, quad)));
    }
    return workgroup_winner(thread, own);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, thread: Thread) {
    let inquiry = inquiries[group.x];
    let offset = normaliser(inquiry.output, thread);
    if thread.index == 0 {
        // A draw that failed, or does not count, left no token.
        let token = min(select(inquiry.token, drawn[inquiry.draw], inquiry.token == TOKEN_FED), VOCABULARY - 1);
        answers[group.x].chosen = logits[inquiry.output * QUADS + token / 4][token % 4] - offset;
    }
    var ahead = UNBEATEN;
    for (var place = 0u; place < inquiry.alternatives; place++) {
        ahead = runner_up(inquiry.output, ahead, thread.index);
        if thread.index == 0 {
            answers[group.x].tokens[place] = ahead.token;
            answers[group.x].logprobs[place] = ahead.mark - offset;
        }
    }
}
