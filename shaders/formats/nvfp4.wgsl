// The decoder of NVFP4 weights: 32 E2M1 codes in a pack, with an E4M3 scale for each 16. `lib/pack.wgsl` describes the
// interface.
//
// The codes decode to twice their values, which are integers, and the group scales are halved to make up for it.

import package::lib::pack::{E4M3_UNIT, Pack, e4m3, group_scales, scale_bytes, signed_fields};

const PACK_VEC4S = 8u;
const INT8_FACTOR = 1.0;
const MAX_WEIGHT = 4096.0;

fn scale_word(index: u32) -> u32 {
    return group_scales[index / 2];
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    let bytes = scale_bytes(word, 2 * index);
    return vec2(e4m3(bytes, 0), e4m3(bytes, 1)) * (E4M3_UNIT / 2);
}

fn decode_f32(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    return signed_fields(decode_int8(pack, vec4_idx), 0, 8);
}

// This function works on all eight nibbles of a word at once, so two vec4s share all but the last line.
fn decode_int8(pack: Pack, vec4_idx: u32) -> u32 {
    let word = pack.words[vec4_idx / 2];
    // The codes 0 to 7 become 0, 1, 2, 3, 4, 6, 8 and 12.
    let past_four = word & (((word >> 2) & 0x11111111u) * 3);
    let magnitudes = (word & 0x77777777u) + past_four + (past_four & (past_four << 1));
    // No code is a negative zero, so negating carries nothing out of a nibble.
    let negative = (word >> 3) & 0x11111111u;
    let high_nibbles = negative * 15;
    let low_nibbles = (magnitudes ^ high_nibbles) + negative;
    let shift = 4 * (vec4_idx % 2);
    return ((low_nibbles >> shift) & 0x0f0f0f0fu) | ((high_nibbles << (4 - shift)) & 0xf0f0f0f0u);
}
