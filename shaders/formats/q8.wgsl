// The decoder of q8 weights: 16 signed bytes in a pack, with one scale byte. `lib/pack.wgsl` describes the interface.

import package::lib::pack::{Pack, group_scale, group_scales, scale_bytes, signed_fields, signed_fields_f16};

const PACK_VEC4S = 4u;
const INT8_FACTOR = 1.0;
const MAX_WEIGHT = 256.0;

fn scale_word(index: u32) -> u32 {
    return group_scales[index / 4];
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    return vec2(group_scale(scale_bytes(word, index)));
}

fn decode_f32(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    return signed_fields(pack.words[vec4_idx], 0, 8);
}

fn decode_int8(pack: Pack, vec4_idx: u32) -> u32 {
    return pack.words[vec4_idx];
}

fn decode_f16(pack: Pack, vec4_idx: u32) -> vec4<f16> {
    return signed_fields_f16(pack.words[vec4_idx], 0, 8);
}
