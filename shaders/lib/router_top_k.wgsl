// The top-k of an MoE router. Each expert's thread counts the experts that beat it, which needs no barriers.

import constants::ROUTER_LOGITS;

// The padding to whole vec4s keeps the workgroup variables after the scores aligned.
const PADDED_LOGITS = (ROUTER_LOGITS + 3) / 4 * 4;

var<workgroup> sh_biased_scores: array<f32, PADDED_LOGITS>;

// Returns an expert's rank, which is 0 for the best. A tie goes to the lower index. With constant bounds a driver
// unrolls the loop, which pays only for few experts: fetching the code takes four times as long as running it.
fn rank(own: u32) -> u32 {
    let score = sh_biased_scores[own];
    var ahead = 0u;
    if ROUTER_LOGITS <= 32 {
        for (var other = 0u; other < ROUTER_LOGITS; other++) {
            ahead += u32(select(sh_biased_scores[other] > score, sh_biased_scores[other] >= score, other < own));
        }
        return ahead;
    }
    for (var earlier = 0u; earlier < own; earlier++) {
        ahead += u32(sh_biased_scores[earlier] >= score);
    }
    for (var later = own + 1; later < ROUTER_LOGITS; later++) {
        ahead += u32(sh_biased_scores[later] > score);
    }
    return ahead;
}
