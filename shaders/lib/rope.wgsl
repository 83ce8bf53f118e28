// Rotary position embedding (RoPE). By default channel `c < ROTARY_PAIRS` is rotated with channel `c + ROTARY_PAIRS`,
// as in GPT-NeoX. `rope_interleaved` rotates neighbouring channels instead, as in GPT-J.

import constants::ROTARY_PAIRS;

// The angle by which a pair advances from one position to the next, in units of 2⁻³² of a full circle. Full circles
// then drop out exactly in u32 arithmetic, at any position.
struct Frequency {
    whole: u32,
    fraction: f32,
}

@group(0) @binding(9) var<storage> frequencies: array<Frequency>; // [ROTARY_PAIRS]

// WGSL's own `sin` and `cos` need only be accurate to 2⁻¹¹, so this function sums their series, after reducing the
// angle to within ±π/4.
fn cos_and_sin(phase: u32) -> vec2<f32> {
    let quarter = (phase + 0x20000000u) >> 30;
    let x = f32(bitcast<i32>(phase - (quarter << 30))) * (6.283185307179586 / 4294967296.0);
    let x2 = x * x;
    let cosine = 1.0 + x2 * (-1.0 / 2 + x2 * (1.0 / 24 + x2 * (-1.0 / 720 + x2 * (1.0 / 40320))));
    let sine = x + x * x2 * (-1.0 / 6 + x2 * (1.0 / 120 + x2 * (-1.0 / 5040 + x2 * (1.0 / 362880))));
    return select(vec2(cosine, sine), vec2(-sine, cosine), quarter % 2 == 1) * select(1.0, -1.0, quarter >= 2);
}

fn rope_partner(channel: u32) -> u32 {
    return select(channel - ROTARY_PAIRS, channel + ROTARY_PAIRS, channel < ROTARY_PAIRS);
}

fn pair_cos_and_sin(frequency: Frequency, position: u32) -> vec2<f32> {
    return cos_and_sin(position * frequency.whole + u32(f32(position) * frequency.fraction));
}

// Returns the factors of a channel's own value and of its partner's. Channels from `2 * ROTARY_PAIRS` on are not
// rotated.
fn rope_coefficients(frequency: Frequency, channel: u32, position: u32) -> vec2<f32> {
    let angle = pair_cos_and_sin(frequency, position);
    let coefficients = vec2(angle.x, select(angle.y, -angle.y, channel < ROTARY_PAIRS));
    return select(vec2(1.0, 0.0), coefficients, channel < 2 * ROTARY_PAIRS);
}

// Returns a channel after RoPE, given its own value and its partner's.
fn rope(channel: u32, position: u32, own: f32, other: f32) -> f32 {
    return dot(rope_coefficients(frequencies[channel % ROTARY_PAIRS], channel, position), vec2(own, other));
}

// Returns a vec4 after RoPE with interleaved pairs: (x, y) and (z, w).
fn rope_interleaved(vec4_idx: u32, position: u32, channels: vec4<f32>) -> vec4<f32> {
    let angles = vec4(pair_cos_and_sin(frequencies[2 * vec4_idx], position),
        pair_cos_and_sin(frequencies[2 * vec4_idx + 1], position));
    return channels * angles.xxzz + vec4(-channels.y, channels.x, -channels.w, channels.z) * angles.yyww;
}
