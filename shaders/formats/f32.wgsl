import package::lib::pack::{Pack, codes};

const PACK_QUADS = 1u;

fn load_pack(index: u32) -> Pack {
    return Pack(codes[index], vec2(1.0));
}

fn code_quad(pack: Pack, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(pack.words);
}
