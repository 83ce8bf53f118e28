// The decoder of the grouped formats: codes of 2 to 8 bits, with a scale and perhaps an offset for each group.
// `lib/pack.wgsl` describes the interface, and `lib/grouped_row.wgsl` loads the packs.
//
// With EXPANDED, the codes are indices into a table or a grid, and a pack already holds their values as 32 signed bytes.

import constants::{CODE_BITS, EXTRA_WORDS, PACK_WEIGHTS};
import package::lib::pack::{Pack, signed_fields, signed_fields_f16};

const PACK_VEC4S = PACK_WEIGHTS / 4;
const MAX_WEIGHT = 256.0;
@if(EXPANDED) const VALUE_BITS = 8u;
@if(!EXPANDED) const VALUE_BITS = CODE_BITS;
const INT8_FACTOR = f32(1u << (8 - VALUE_BITS));

// Returns the values of four codes, each in the highest bits of a byte.
@if(EXPANDED)
fn decode_int8(pack: Pack, vec4_idx: u32) -> u32 {
    return select(pack.words, pack.extra, vec4_idx >= 4)[vec4_idx % 4];
}

// A code's high bits are in one bit plane and its low bits, one for each extra word, are in another.
@if(!EXPANDED)
fn decode_int8(pack: Pack, vec4_idx: u32) -> u32 {
    const HIGH_BITS = CODE_BITS - EXTRA_WORDS;
    return plane_fields(pack.words, HIGH_BITS, vec4_idx, 8 - HIGH_BITS)
        | plane_fields(pack.extra, EXTRA_WORDS, vec4_idx, 8 - CODE_BITS);
}

// Takes four neighbours' fields from a bit plane that has `width` bits a weight, and moves them to bit `place` of their
// bytes.
fn plane_fields(plane: vec4<u32>, width: u32, vec4_idx: u32, place: u32) -> u32 {
    let word = plane[vec4_idx * width / 8];
    let found = vec4_idx * width % 8;
    let moved = (word << (max(place, found) - found)) >> (max(place, found) - place);
    return moved & ((((1u << width) - 1) << place) * 0x01010101u);
}

// Returns a word with four codes, one in each byte, and the bit at which they start there. Codes in one plane are
// converted where they lie.
fn whole_codes(pack: Pack, vec4_idx: u32) -> vec2<u32> {
    if VALUE_BITS < 8 && EXTRA_WORDS == 0 {
        return vec2(pack.words[vec4_idx * VALUE_BITS / 8], vec4_idx * VALUE_BITS % 8);
    }
    return vec2(decode_int8(pack, vec4_idx), 8 - VALUE_BITS);
}

fn decode_f32(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    let whole = whole_codes(pack, vec4_idx);
    return signed_fields(whole.x, whole.y, VALUE_BITS);
}

fn decode_f16(pack: Pack, vec4_idx: u32) -> vec4<f16> {
    let whole = whole_codes(pack, vec4_idx);
    return signed_fields_f16(whole.x, whole.y, VALUE_BITS);
}
