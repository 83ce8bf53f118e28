// One shard of a matrix, in whichever format stands for `package::format`.

import constants::{COLUMNS, WEIGHT_ROWS};
import package::format::{PACK_QUADS, code_quad, pack_scales, scale_word};
@if(PLAIN_CODES) import package::format::half_quad;
import package::lib::pack::{GROUP_QUADS, Pack, codes};

const ROW_QUADS = COLUMNS / 4;
const ROW_PACKS = ROW_QUADS / PACK_QUADS;

// It is ROW_PACKS. Were a driver to know that, it would write out more rounds of a loop than its instruction cache holds.
fn row_packs() -> u32 {
    return min(ROW_PACKS, arrayLength(&codes));
}

// A pack that memory has been asked for. Only decoding it waits for the answer.
struct Fetched {
    words: vec4<u32>,
    scale_word: u32,
    index: u32,
}

// A row past the end reads as the last one, so that tiles need no branch.
fn fetch_pack(expert_row: u32, row: u32, pack: u32) -> Fetched {
    let index = (expert_row + min(row, WEIGHT_ROWS - 1)) * ROW_PACKS + pack;
    return Fetched(codes[index], scale_word(index), index);
}

fn decoded(fetched: Fetched) -> Pack {
    return Pack(fetched.words, pack_scales(fetched.scale_word, fetched.index));
}

fn pack_at(expert_row: u32, row: u32, pack: u32) -> Pack {
    return decoded(fetch_pack(expert_row, row, pack));
}

// Four weights, still without their row's scale.
fn weight_quad(pack: Pack, quad: u32) -> vec4<f32> {
    return code_quad(pack, quad) * pack.scales[quad / GROUP_QUADS];
}

// The same in f16, in the order `xzyw`, which takes the fewest steps to decode.
fn half_weight_quad(pack: Pack, quad: u32) -> vec4<f16> {
    @if(PLAIN_CODES) return half_quad(pack, quad) * f16(pack.scales[quad / GROUP_QUADS]);
    @else return vec4<f16>(weight_quad(pack, quad).xzyw);
}
