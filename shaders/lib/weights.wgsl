// Loads and dequantises one shard of a weight matrix. The host binds `package::format` to a file of `formats/`.

import constants::{COLUMNS, WEIGHT_ROWS};
import package::format::{PACK_VEC4S, decode_f32, pack_scales, scale_word};
@if(PLAIN_CODES) import package::format::decode_f16;
@if(GROUPED) import package::lib::grouped_row::{fetch_grouped, unpack_grouped};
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
    @if(GROUPED) extra: vec2<u32>,
    @if(GROUPED) entries: vec4<u32>,
}

// `row` is clamped to the last row, so that tiles need no branch at the edge.
fn fetch_pack(expert_row: u32, row: u32, pack: u32) -> RawPack {
    let shard_row = expert_row + min(row, WEIGHT_ROWS - 1);
    @if(GROUPED) return fetch_grouped(shard_row, pack);
    @else {
        let index = shard_row * ROW_PACKS + pack;
        return RawPack(codes[index], scale_word(index), index);
    }
}

fn decode_scales(fetched: RawPack) -> Pack {
    @if(GROUPED) return unpack_grouped(fetched);
    @else return Pack(fetched.words, pack_scales(fetched.scale_word, fetched.index));
}

fn load_pack(expert_row: u32, row: u32, pack: u32) -> Pack {
    return decode_scales(fetch_pack(expert_row, row, pack));
}

// Returns four weights, with their group's scale and offset but without their row's scale.
fn dequantize(pack: Pack, vec4_idx: u32) -> vec4<f32> {
    let group = vec4_idx / GROUP_VEC4S;
    @if(OFFSETS) return fma(decode_f32(pack, vec4_idx), vec4(pack.scales[group]), vec4(pack.offsets[group]));
    @else return decode_f32(pack, vec4_idx) * pack.scales[group];
}

// Does what `dequantize` does, in f16. The order is `xzyw`, which takes the fewest instructions to decode.
fn dequantize_f16(pack: Pack, vec4_idx: u32) -> vec4<f16> {
    let group = vec4_idx / GROUP_VEC4S;
    @if(OFFSETS) return fma(decode_f16(pack, vec4_idx), vec4(f16(pack.scales[group])), vec4(f16(pack.offsets[group])));
    @elif(PLAIN_CODES) return decode_f16(pack, vec4_idx) * f16(pack.scales[group]);
    @else return vec4<f16>(dequantize(pack, vec4_idx).xzyw);
}
