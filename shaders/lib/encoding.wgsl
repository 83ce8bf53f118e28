// Activations as int8. A block has one scale, which follows from its peak: its largest magnitude.

const BLOCK_QUADS = 8u;
// The least peak, which keeps the reciprocal finite where all values are zero.
const TINY = 1e-30f;

fn to_bytes(values: vec4<f32>, peak: f32) -> u32 {
    return pack4x8snorm(values / peak);
}

fn byte_scale(peak: f32) -> f32 {
    return peak / 127.0;
}
