// The decoder of bf16 weights: 8 in a pack, with no scales. `lib/pack.wgsl` describes the interface.

import package::lib::pack::Pack;

const PACK_VEC4S = 2u;

fn scale_word(index: u32) -> u32 {
    return 0;
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    return vec2(1.0);
}

fn decode_f32(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    let words = select(pack.words.xy, pack.words.zw, vec4_idx == 1);
    return bitcast<vec4<f32>>(vec4(words.x << 16, words.x & 0xffff0000u, words.y << 16, words.y & 0xffff0000u));
}
