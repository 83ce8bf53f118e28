import package::lib::pack::{E4M3_UNIT, Pack, codes, e4m3};

const PACK_QUADS = 4u;

fn load_pack(index: u32) -> Pack {
    return Pack(codes[index], vec2(E4M3_UNIT));
}

fn code_quad(pack: Pack, quad: u32) -> vec4<f32> {
    let word = pack.words[quad];
    return vec4(e4m3(word, 0), e4m3(word, 1), e4m3(word, 2), e4m3(word, 3));
}
