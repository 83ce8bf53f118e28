import package::lib::pack::{Pack, codes, group_scale, scale_bytes, signed_fields, signed_halves};

const PACK_QUADS = 4u;
const BYTE_FACTOR = 1.0;

fn load_pack(index: u32) -> Pack {
    return Pack(codes[index], vec2(group_scale(scale_bytes(index))));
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
