// The decoder of f16 weights: 8 in a pack, with no scales. `lib/pack.wgsl` describes the interface.

import package::lib::math::unpack_f16;
import package::lib::pack::Pack;

const PACK_VEC4S = 2u;

fn scale_word(index: u32) -> u32 {
    return 0;
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    return vec2(1.0);
}

fn decode_f32(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    return unpack_f16(select(pack.words.xy, pack.words.zw, vec4_idx == 1));
}
