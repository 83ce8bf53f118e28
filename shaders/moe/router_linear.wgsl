// The top-k of a linear MoE router, with DeepSeek-V3's group-limited routing. A workgroup routes one row.
//
// An expert's score is the sigmoid or the SOFTMAX of its logit. The experts are ranked by their score plus a BIAS, if
// there is one, within the KEPT_GROUPS best groups. The routing weights are the scores without the bias. With
// EXPERT_SCALES, each is multiplied by a scale of its expert after they have been renormalised.

import constants::{EXPERTS_PER_TOKEN, GROUPS, INPUT_STRIDE, KEPT_GROUPS, ROUTER_LOGITS, SCALE, THREADS};
import package::lib::math::{NEG_INF, sigmoid};
import package::lib::moe_routing::Assignment;
import package::lib::reduce::{Thread, workgroup_max, workgroup_sum};
import package::lib::router_top_k::{rank, sh_biased_scores};

@group(0) @binding(1) var<storage> input: array<f32>; // [rows, INPUT_STRIDE]
@group(0) @binding(2) var<storage> bias: array<f32>; // [ROUTER_LOGITS]
@group(0) @binding(3) var<storage, read_write> assignments: array<Assignment>; // [rows, EXPERTS_PER_TOKEN]
@group(0) @binding(4) var<storage> expert_scales: array<f32>; // [ROUTER_LOGITS]

const GROUP_SIZE = ROUTER_LOGITS / GROUPS;

var<workgroup> sh_group_scores: array<f32, GROUPS>;
var<workgroup> sh_assignments: array<Assignment, EXPERTS_PER_TOKEN>;

// Returns the sum of a group's two highest scores with BIAS, and otherwise its highest.
fn group_score(group: u32) -> f32 {
    var best = vec2(NEG_INF);
    for (var expert = group * GROUP_SIZE; expert < (group + 1) * GROUP_SIZE; expert++) {
        best = vec2(max(best.x, sh_biased_scores[expert]), max(best.y, min(best.x, sh_biased_scores[expert])));
    }
    @if(BIAS) return best.x + best.y;
    @else return best.x;
}

fn is_kept(group: u32) -> bool {
    var ahead = 0u;
    for (var other = 0u; other < GROUPS; other++) {
        let lead = sh_group_scores[other] - sh_group_scores[group];
        ahead += u32(lead > 0.0 || (lead == 0.0 && other < group));
    }
    return ahead < KEPT_GROUPS;
}

// Returns a row's largest logit, and Σ e^(logit − largest).
fn softmax_terms(row: u32, thread: Thread) -> vec2<f32> {
    var largest = NEG_INF;
    for (var expert = thread.index; expert < ROUTER_LOGITS; expert += THREADS) {
        largest = max(largest, input[row * INPUT_STRIDE + expert]);
    }
    largest = workgroup_max(thread, largest);
    var sum = 0.0;
    for (var expert = thread.index; expert < ROUTER_LOGITS; expert += THREADS) {
        sum += exp(input[row * INPUT_STRIDE + expert] - largest);
    }
    return vec2(largest, workgroup_sum(thread, sum));
}

fn score(row: u32, expert: u32, terms: vec2<f32>) -> f32 {
    let logit = input[row * INPUT_STRIDE + expert];
    @if(SOFTMAX) return exp(logit - terms.x) / terms.y;
    @else return sigmoid(logit);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, own: Thread) {
    let row = id.x;
    let thread = own.index;
    var terms: vec2<f32>;
    @if(SOFTMAX) { terms = softmax_terms(row, own); }
    for (var expert = thread; expert < ROUTER_LOGITS; expert += THREADS) {
        sh_biased_scores[expert] = score(row, expert, terms);
        @if(BIAS) { sh_biased_scores[expert] += bias[expert]; }
    }
    workgroupBarrier();
    if KEPT_GROUPS < GROUPS {
        for (var group = thread; group < GROUPS; group += THREADS) {
            sh_group_scores[group] = group_score(group);
        }
        workgroupBarrier();
        for (var expert = thread; expert < ROUTER_LOGITS; expert += THREADS) {
            sh_biased_scores[expert] = select(NEG_INF, sh_biased_scores[expert], is_kept(expert / GROUP_SIZE));
        }
        workgroupBarrier();
    }

    for (var expert = thread; expert < ROUTER_LOGITS; expert += THREADS) {
        let expert_rank = rank(expert);
        if expert_rank < EXPERTS_PER_TOKEN {
            sh_assignments[expert_rank] = Assignment(expert, score(row, expert, terms));
        }
    }
    workgroupBarrier();
    for (var expert_rank = thread; expert_rank < EXPERTS_PER_TOKEN; expert_rank += THREADS) {
        var scale = SCALE;
        @if(RENORMALISE) {
            var total = 1e-20;
            for (var other = 0u; other < EXPERTS_PER_TOKEN; other++) {
                total += sh_assignments[other].weight;
            }
            scale /= total;
        }
        @if(EXPERT_SCALES) scale *= expert_scales[min(sh_assignments[expert_rank].expert, ROUTER_LOGITS - 1)];
        assignments[row * EXPERTS_PER_TOKEN + expert_rank] =
            Assignment(sh_assignments[expert_rank].expert, sh_assignments[expert_rank].weight * scale);
    }
}
