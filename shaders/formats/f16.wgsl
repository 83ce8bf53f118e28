import package::lib::math::from_halves;
import package::lib::pack::Pack;

const PACK_QUADS = 2u;

fn scale_word(index: u32) -> u32 {
    return 0;
}

fn pack_scales(word: u32, index: u32) -> vec2<f32> {
    return vec2(1.0);
}

fn code_quad(pack: Pack, quad: u32) -> vec4<f32> {
    return from_halves(select(pack.words.xy, pack.words.zw, quad == 1));
}
