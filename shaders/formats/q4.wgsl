import package::lib::pack::{Pack, group_scale, group_scales, scale_bytes, signed_fields, signed_halves};

const PACK_QUADS = 8u;
const BYTE_FACTOR = 16.0;

fn scale_word(index: u32) -> u32 {
    return group_scales[index / 2];
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    let bytes = scale_bytes(word, 2 * index);
    return vec2(group_scale(bytes), group_scale(bytes >> 8));
}

fn code_quad(pack: Pack, quad: u32) -> vec4<f32> {
    return signed_fields(pack.words[quad / 2], 4 * (quad % 2), 4);
}

fn byte_quad(pack: Pack, quad: u32) -> u32 {
    return (pack.words[quad / 2] << (4 - 4 * (quad % 2))) & 0xf0f0f0f0u;
}

fn half_quad(pack: Pack, quad: u32) -> vec4<f16> {
    return signed_halves(pack.words[quad / 2], 4 * (quad % 2), 4);
}
