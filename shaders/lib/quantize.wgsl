// Absmax quantisation of activations: to int8 with a scale for each block of 32 values, or to f16 with a scale for each
// row.

import package::lib::math::pack_f16;

const BLOCK_VEC4S = 8u;
// This lower bound keeps the reciprocal of an absmax finite where all values are zero.
const MIN_ABSMAX = 1e-30f;

fn quantize_int8(values: vec4<f32>, absmax: f32) -> u32 {
    return pack4x8snorm(values / absmax);
}

fn int8_scale(absmax: f32) -> f32 {
    return absmax / 127.0;
}

// A row's absmax is scaled to this value in f16. It is high, so that small values keep their digits.
const F16_ABSMAX = 4096.0;

// Returns the values in the order `xzyw`, in which weights take the fewest instructions to decode.
fn quantize_f16(values: vec4<f32>, absmax: f32) -> vec2<u32> {
    return pack_f16(values.xzyw * (F16_ABSMAX / absmax));
}

fn f16_scale(absmax: f32) -> f32 {
    return absmax / F16_ABSMAX;
}

// Returns the offset of a quantised vec4: row-major or, with TILES, in the tiles that `gemm_skinny` reads.
fn quantized_offset(row: u32, vec4_idx: u32, row_vec4s: u32) -> u32 {
    @if(TILES) {
        let chunk = row / 16 * ((row_vec4s + 127) / 128 * 4) + vec4_idx / 32;
        return ((chunk * 8 + vec4_idx % 8) * 16 + row % 16) * 4 + vec4_idx / 8 % 4;
    }
    @else return row * row_vec4s + vec4_idx;
}
