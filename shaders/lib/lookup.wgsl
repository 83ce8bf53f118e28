// Turns the 32 indices of a pack into their values, which are signed bytes. The first 16 are returned in `words`, and
// the others in `extra`.

import constants::{TABLE_0, TABLE_1, TABLE_2, TABLE_3};
import package::lib::pack::{Pack, group_scales};

// Takes the bits of `ones` where `mask` has a one, and those of `zeros` elsewhere.
fn select_bits(zeros: vec4<u32>, ones: vec4<u32>, mask: u32) -> vec4<u32> {
    return (zeros & vec4(~mask)) | (ones & vec4(mask));
}

// Returns one bit of each of a word's bytes, repeated over a whole word.
fn spread_bit(bytes: u32, bit: u32) -> vec4<u32> {
    return ((vec4(bytes) >> (vec4(0u, 8u, 16u, 24u) + bit)) & vec4(1u)) * 0xffffffffu;
}

// Returns one bit plane of the values, from the four of the indices. The table is constant, so a driver reduces this to
// a few instructions.
fn value_plane(planes: vec4<u32>, bit: u32) -> u32 {
    let lower = select_bits(spread_bit(TABLE_0, bit), spread_bit(TABLE_1, bit), planes.z);
    let upper = select_bits(spread_bit(TABLE_2, bit), spread_bit(TABLE_3, bit), planes.z);
    let four = select_bits(lower, upper, planes.w);
    let two = select_bits(four, four.zwzw, planes.y);
    return select_bits(two, two.yyyy, planes.x).x;
}

// Looks 4-bit indices up in the table of 16 bytes. WGSL has no byte shuffle, so the look-up is bit-sliced: each of
// `planes` has one bit of all 32 indices, and the eight planes of the values are then transposed into bytes.
fn table_values(planes: vec4<u32>) -> Pack {
    var pack = Pack();
    @unroll for (var bit = 0u; bit < 4; bit++) {
        pack.words[bit] = value_plane(planes, bit);
        pack.extra[bit] = value_plane(planes, bit + 4);
    }
    // Each round exchanges one bit of a word's number with one bit of a bit's place in its byte.
    @unroll for (var round = 0u; round < 3; round++) {
        let distance = vec4(4u >> round);
        let mask = vec3(0x0f0f0f0fu, 0x33333333u, 0x55555555u)[round];
        let low = select_bits(pack.extra << distance, pack.words, mask);
        let high = select_bits(pack.extra, pack.words >> distance, mask);
        pack.words = vec4(low.x, high.x, low.y, high.y);
        pack.extra = vec4(low.z, high.z, low.w, high.w);
    }
    return pack;
}

// Looks eight 9-bit indices up in the grid at the start of `group_scales`, whose words hold four magnitudes each.
fn grid_values(low_bytes: vec2<u32>, ninth_bits: u32, signs: u32) -> Pack {
    var values: array<vec4<u32>, 2>;
    @unroll for (var point = 0u; point < 8; point++) {
        let index = ((low_bytes[point / 4] >> (8 * (point % 4))) & 0xffu) | (((ninth_bits >> point) & 1) << 8);
        // The magnitudes are odd, so negating one flips all its other bits.
        values[point / 4][point % 4] = group_scales[index] ^ (((signs >> point) & 0x01010101u) * 0xfeu);
    }
    return Pack(values[0], vec2(0.0), values[1], vec2(0.0));
}
