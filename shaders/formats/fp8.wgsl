// The decoder of FP8 E4M3 weights: 16 in a pack, with BLOCK_SCALES or with row scales alone. `lib/pack.wgsl` describes
// the interface.

@if(BLOCK_SCALES) import constants::{BLOCK_COLUMNS, COLUMNS};
import package::lib::pack::{E4M3_UNIT, Pack, e4m3, group_scales};

const PACK_VEC4S = 4u;

@if(!BLOCK_SCALES)
fn scale_word(index: u32) -> u32 {
    return 0x3f800000u; // 1.0
}

// Each row has an f32 for each block of columns, of which the last may be short.
@if(BLOCK_SCALES)
fn scale_word(index: u32) -> u32 {
    const ROW_PACKS = COLUMNS / 16;
    const ROW_BLOCKS = (COLUMNS + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
    return group_scales[index / ROW_PACKS * ROW_BLOCKS + index % ROW_PACKS / (BLOCK_COLUMNS / 16)];
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    return vec2(bitcast<f32>(word) * E4M3_UNIT);
}

fn decode_f32(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    let word = pack.words[vec4_idx];
    return vec4(e4m3(word, 0), e4m3(word, 1), e4m3(word, 2), e4m3(word, 3));
}
