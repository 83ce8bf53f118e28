// A distribution truncated by top-k, top-p and min-p: what turns a row of scores into probabilities.
//
// A token's gap is how far its score is below the highest, quantised to a 24-bit integer. Each of the three filters
// becomes a threshold on the gap.

// Gaps reach 32 nats. A token below that would be sampled once in 10¹⁴ times.
const GAP_UNITS_PER_NAT = 524288.0;
const MAX_GAP = 0xffffffu;

struct Truncation {
    max_score: f32,
    max_gap: u32, // the threshold: tokens with a larger gap are excluded
    max_prob: f32, // the most likely token's probability, or 0 if it was not computed
}

fn quantized_gaps(max_score: f32, scores: vec4<f32>) -> vec4<u32> {
    return vec4<u32>(min((max_score - scores) * GAP_UNITS_PER_NAT, vec4(f32(MAX_GAP + 1))));
}

fn probabilities(truncation: Truncation, scores: vec4<f32>) -> vec4<f32> {
    return select(vec4(0.0), truncation.max_prob * exp(scores - truncation.max_score),
        quantized_gaps(truncation.max_score, scores) <= vec4(truncation.max_gap));
}
