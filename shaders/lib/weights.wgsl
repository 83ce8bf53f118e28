// Loads and dequantises one shard of a weight matrix. The host binds `package::format` to a file of `formats/`.

import constants::{COLUMNS, WEIGHT_ROWS};
import package::format::{PACK_VEC4S, decode_f32, pack_scales, scale_word};
@if(PLAIN_CODES) import package::format::decode_f16;
import package::lib::pack::{GROUP_VEC4S, Pack, codes};

const ROW_VEC4S = COLUMNS / 4;
const ROW_PACKS = ROW_VEC4S / PACK_VEC4S;

// Returns ROW_PACKS in a way that a driver cannot see through. A driver that knew the bound would unroll more of a loop
// than its instruction cache holds.
fn row_packs() -> u32 {
    return min(ROW_PACKS, arrayLength(&codes));
}

// A pack whose loads have been issued. Nothing waits for memory until the pack is decoded.
struct RawPack {
    words: vec4<u32>,
    scale_word: u32,
    index: u32,
}

// `row` is clamped to the last row, so that tiles need no branch at the edge.
fn fetch_pack(expert_row: u32, row: u32, pack: u32) -> RawPack {
    let index = (expert_row + min(row, WEIGHT_ROWS - 1)) * ROW_PACKS + pack;
    return RawPack(codes[index], scale_word(index), index);
}

fn decode_scales(fetched: RawPack) -> Pack {
    return Pack(fetched.words, pack_scales(fetched.scale_word, fetched.index));
}

fn load_pack(expert_row: u32, row: u32, pack: u32) -> Pack {
    return decode_scales(fetch_pack(expert_row, row, pack));
}

// Returns four weights, with their group's scale but without their row's.
fn dequantize(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    return decode_f32(pack, vec4_idx) * pack.scales[vec4_idx / GROUP_VEC4S];
}

// Does what `dequantize` does, in f16. The order is `xzyw`, which takes the fewest instructions to decode.
fn dequantize_f16(pack: Pack, vec4_idx: u32) -> vec4<f16> {
    @if(PLAIN_CODES) return decode_f16(pack, vec4_idx) * f16(pack.scales[vec4_idx / GROUP_VEC4S]);
    @else return vec4<f16>(dequantize(pack, vec4_idx).xzyw);
}
