// Loads a pack of a grouped format, and decodes its scales and offsets. `src/kernels/grouped.rs` describes the bytes.

import constants::{
    CODE_BITS, COLUMNS, ENTRY_BYTES, EXTRA_WORDS, FIRST_ENTRY_WORD, FIRST_SUPER_WORD, GRID_WORDS, GROUP_WEIGHTS,
    PACK_WEIGHTS, SCALE_ROW_WORDS,
};
import package::lib::lookup::{grid_values, table_values};
import package::lib::pack::{Pack, SCALE_VEC4S, codes, group_scales};
import package::lib::weights::RawPack;

const PACK_ENTRIES = PACK_WEIGHTS / 4 / SCALE_VEC4S;
const SUPER_BLOCK = 256u;
// A stored code is signed: the unsigned one, to which minimums and zero points refer, less this.
const MIDDLE_CODE = f32(1u << (CODE_BITS - 1));

// Returns the offset of a pack's first entry among its row's, in bytes.
fn entry_byte(pack: u32) -> u32 {
    return pack * PACK_WEIGHTS / GROUP_WEIGHTS * ENTRY_BYTES;
}

fn fetch_grouped(row: u32, pack: u32) -> RawPack {
    var fetched = RawPack();
    fetched.index = pack;
    let words = codes[row * (COLUMNS / PACK_WEIGHTS) + pack];
    @if(NARROW_PACKS) fetched.words = vec4(words, 0, 0);
    @else fetched.words = words;
    let start = GRID_WORDS + row * SCALE_ROW_WORDS;
    @unroll for (var word = 0u; word < EXTRA_WORDS; word++) {
        fetched.extra[word] = group_scales[start + pack * EXTRA_WORDS + word];
    }
    @unroll for (var word = 0u; word < (PACK_ENTRIES * ENTRY_BYTES + 3) / 4; word++) {
        fetched.entries[word] = group_scales[start + FIRST_ENTRY_WORD + entry_byte(pack) / 4 + word];
    }
    @if(BYTE_SCALES) fetched.scale_word = group_scales[start + FIRST_SUPER_WORD + pack / (SUPER_BLOCK / PACK_WEIGHTS)];
    return fetched;
}

// Returns a word that starts with the entry of one of a pack's groups.
fn entry_word(fetched: RawPack, group: u32) -> u32 {
    let byte = entry_byte(fetched.index) + group * ENTRY_BYTES;
    return fetched.entries[group * ENTRY_BYTES / 4] >> (8 * (byte % 4));
}

// Returns a group's scale, and its minimum or zero point. The second has no meaning if the format has neither.
fn entry_values(fetched: RawPack, group: u32) -> vec2<f32> {
    let word = entry_word(fetched, group);
    @if(F32_SCALES) return bitcast<vec2<f32>>(vec2(word, fetched.entries[group * ENTRY_BYTES / 4 + 1]));
    @elif(BYTE_SCALES) return vec2<f32>(bitcast<vec2<i32>>(vec2(word << 24, word << 16)) >> vec2(24u))
        * unpack2x16float(fetched.scale_word);
    @elif(POWER_SCALES) return vec2(bitcast<f32>((word & 0xffu) << 23));
    @else return unpack2x16float(word);
}

fn unpack_grouped(fetched: RawPack) -> Pack {
    var pack = Pack();
    @if(TABLE) pack = table_values(fetched.words);
    @elif(GRID) pack = grid_values(fetched.words.xy, entry_word(fetched, 0) >> 8, fetched.extra.x);
    @else {
        pack.words = fetched.words;
        pack.extra = vec4(fetched.extra, 0, 0);
    }
    let first = entry_values(fetched, 0);
    let last = entry_values(fetched, PACK_ENTRIES - 1);
    pack.scales = vec2(first.x, last.x);
    @if(ZERO_POINTS) pack.offsets = pack.scales * (MIDDLE_CODE - vec2(first.y, last.y));
    @elif(OFFSETS) pack.offsets = pack.scales * MIDDLE_CODE + vec2(first.y, last.y);
    return pack;
}
