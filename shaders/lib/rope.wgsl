// Rotary position encoding. Channel `c < ROTARY_PAIRS` turns with channel `c + ROTARY_PAIRS`.

import constants::ROTARY_PAIRS;

// How far a pair turns from one position to the next, in 2⁻³² turns. Whole turns then drop out exactly, at any position.
struct Frequency {
    whole: u32,
    fraction: f32,
}

@group(0) @binding(9) var<storage> frequencies: array<Frequency>; // [ROTARY_PAIRS]

// WGSL's own `sin` and `cos` need only be right to 2⁻¹¹, so this sums their series within an eighth of a turn.
fn cos_and_sin(phase: u32) -> vec2<f32> {
    let quarter = (phase + 0x20000000u) >> 30;
    let x = f32(bitcast<i32>(phase - (quarter << 30))) * (6.283185307179586 / 4294967296.0);
    let x2 = x * x;
    let cosine = 1.0 + x2 * (-1.0 / 2 + x2 * (1.0 / 24 + x2 * (-1.0 / 720 + x2 * (1.0 / 40320))));
    let sine = x + x * x2 * (-1.0 / 6 + x2 * (1.0 / 120 + x2 * (-1.0 / 5040 + x2 * (1.0 / 362880))));
    return select(vec2(cosine, sine), vec2(-sine, cosine), quarter % 2 == 1) * select(1.0, -1.0, quarter >= 2);
}

fn partner(channel: u32) -> u32 {
    return select(channel - ROTARY_PAIRS, channel + ROTARY_PAIRS, channel < ROTARY_PAIRS);
}

fn angle_of(pair: u32, position: u32) -> vec2<f32> {
    let frequency = frequencies[pair];
    return cos_and_sin(position * frequency.whole + u32(f32(position) * frequency.fraction));
}

// What a channel's own value and its partner's count for in its turn. Channels from `2 * ROTARY_PAIRS` on stay.
fn turn_of(channel: u32, position: u32) -> vec2<f32> {
    let angle = angle_of(channel % ROTARY_PAIRS, position);
    let turn = vec2(angle.x, select(angle.y, -angle.y, channel < ROTARY_PAIRS));
    return select(vec2(1.0, 0.0), turn, channel < 2 * ROTARY_PAIRS);
}

// A channel after its turn, from its own value and its partner's.
fn turned(channel: u32, position: u32, own: f32, other: f32) -> f32 {
    return dot(turn_of(channel, position), vec2(own, other));
}

// A quad after its turn, where the pairs are neighbouring channels instead.
fn turned_neighbours(quad: u32, position: u32, channels: vec4<f32>) -> vec4<f32> {
    let angles = vec4(angle_of(2 * quad, position), angle_of(2 * quad + 1, position));
    return channels * angles.xxzz + vec4(-channels.y, channels.x, -channels.w, channels.z) * angles.yyww;
}
