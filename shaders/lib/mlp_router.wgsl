// What the two kernels of the MLP router share: its activation, and the way from its logits to a row's assignments.

import constants::{EXPERTS_PER_TOKEN, ROUTER_LOGITS};
import package::lib::math::NEG_INF;
import package::lib::moe_routing::Assignment;
import package::lib::router_top_k::{PADDED_LOGITS, rank, sh_biased_scores};

@group(0) @binding(7) var<storage, read_write> assignments: array<Assignment>; // [rows, EXPERTS_PER_TOKEN]

var<workgroup> sh_logits: array<f32, PADDED_LOGITS>;

fn stage_logit(class_idx: u32, logit: f32, balancing_bias: f32) {
    sh_logits[class_idx] = logit;
    sh_biased_scores[class_idx] = balancing_bias;
}

fn softmax_of(own: u32) -> f32 {
    var best = NEG_INF;
    var total = 0.0;
    @unroll for (var other = 0u; other < ROUTER_LOGITS; other++) {
        best = max(best, sh_logits[other]);
    }
    @unroll for (var other = 0u; other < ROUTER_LOGITS; other++) {
        total += exp(sh_logits[other] - best);
    }
    return exp(sh_logits[own] - best) / total;
}

// Chooses a row's experts from the staged logits. Every thread must call this, after a barrier.
fn assign_top_k(row: u32, thread: u32) {
    var prob = 0.0;
    if thread < ROUTER_LOGITS {
        prob = softmax_of(thread);
        sh_biased_scores[thread] += prob;
    }
    workgroupBarrier();
    if thread < ROUTER_LOGITS {
        let expert_rank = rank(thread);
        if expert_rank < EXPERTS_PER_TOKEN {
            assignments[row * EXPERTS_PER_TOKEN + expert_rank] = Assignment(thread, prob);
        }
    }
}
