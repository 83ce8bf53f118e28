// What turns a draw's scores into probabilities, once top-k, top-p and min-p have made their cut.
//
// A token's depth is how far its score is under the best, as a 24-bit integer. A cut is the greatest depth kept.

// Depths reach 32 nats down; a token below that is drawn once in 10¹⁴ times.
const DEPTHS_IN_A_NAT = 524288.0;
const DEEPEST = 0xffffffu;

struct Law {
    best: f32,
    cut: u32,
    peak: f32, // the best token's probability; 0 if it is not known
}

fn depths_under(best: f32, scores: vec4<f32>) -> vec4<u32> {
    return vec4<u32>(min((best - scores) * DEPTHS_IN_A_NAT, vec4(f32(DEEPEST + 1))));
}

fn probabilities(law: Law, scores: vec4<f32>) -> vec4<f32> {
    return select(vec4(0.0), law.peak * exp(scores - law.best), depths_under(law.best, scores) <= vec4(law.cut));
}
