//! Stand-in values for the vectors of a model with random weights.

/// Returns endless values, uniform between `low` and `high`, that depend only on `seed`.
pub fn uniform(seed: u64, [low, high]: [f32; 2]) -> impl Iterator<Item = f32> {
    // This is SplitMix64. Its top 24 bits make the fraction.
    (1u64..).map(move |count| {
        let mut bits = seed.wrapping_add(count.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        low + (high - low) * ((bits >> 40) as f32 / (1 << 24) as f32)
    })
}
