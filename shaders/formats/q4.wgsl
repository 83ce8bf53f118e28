// The decoder of q4 weights: 32 signed nibbles in a pack, with a scale byte for each 16. `lib/pack.wgsl` describes the
// interface.

import package::lib::pack::{Pack, group_scale, group_scales, scale_bytes, signed_fields, signed_fields_f16};

const PACK_VEC4S = 8u;
const INT8_FACTOR = 16.0;
const MAX_WEIGHT = 16.0;

fn scale_word(index: u32) -> u32 {
    return group_scales[index / 2];
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    let bytes = scale_bytes(word, 2 * index);
    return vec2(group_scale(bytes), group_scale(bytes >> 8));
}

fn decode_f32(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    return signed_fields(pack.words[vec4_idx / 2], 4 * (vec4_idx % 2), 4);
}

fn decode_int8(pack: Pack, vec4_idx: u32) -> u32 {
    return (pack.words[vec4_idx / 2] << (4 - 4 * (vec4_idx % 2))) & 0xf0f0f0f0u;
}

fn decode_f16(pack: Pack, vec4_idx: u32) -> vec4<f16> {
    return signed_fields_f16(pack.words[vec4_idx / 2], 4 * (vec4_idx % 2), 4);
}
