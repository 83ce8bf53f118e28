import package::lib::pack::{Pack, group_scale, group_scales, scale_bytes, signed_fields, signed_halves};

const PACK_QUADS = 4u;
const BYTE_FACTOR = 1.0;

fn scale_word(index: u32) -> u32 {
    return group_scales[index / 4];
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    return vec2(group_scale(scale_bytes(word, index)));
}

fn code_quad(pack: Pack, quad: u32) -> vec4<f32> {
    return signed_fields(pack.words[quad], 0, 8);
}

fn byte_quad(pack: Pack, quad: u32) -> u32 {
    return pack.words[quad];
}

fn half_quad(pack: Pack, quad: u32) -> vec4<f16> {
    return signed_halves(pack.words[quad], 0, 8);
}
