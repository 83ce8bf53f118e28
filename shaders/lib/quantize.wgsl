// Activations as int8, with a scale for each block, or as f16, with one for each row. A scale follows from the peak:
// the largest magnitude.

import package::lib::math::to_halves;

const BLOCK_QUADS = 8u;
// The least peak, which keeps the reciprocal finite where all values are zero.
const TINY = 1e-30f;

fn to_bytes(values: vec4<f32>, peak: f32) -> u32 {
    return pack4x8snorm(values / peak);
}

fn byte_scale(peak: f32) -> f32 {
    return peak / 127.0;
}

// What a row's peak becomes in f16: high, so that small values keep their digits.
const HALF_PEAK = 4096.0;

// In the order `xzyw`, which weights take the fewest steps to decode in.
fn to_scaled_halves(values: vec4<f32>, peak: f32) -> vec2<u32> {
    return to_halves(values.xzyw * (HALF_PEAK / peak));
}

fn half_scale(peak: f32) -> f32 {
    return peak / HALF_PEAK;
}

// Where a quad goes, if a row has so many `quads`. With TILES, that is as `gemm_q4_m16` reads them.
fn encoded_place(row: u32, quad: u32, quads: u32) -> u32 {
    @if(TILES) return ((quad / 32 * 8 + quad % 8) * 16 + row) * 4 + quad / 8 % 4;
    @else return row * quads + quad;
}
