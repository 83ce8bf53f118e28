//! The bytes of FP8 and FP4 weights, and of their scales.

use std::array;

use crate::kernels::{Format, GROUP, PackedRows};
use crate::parallel;

/// The magnitudes of NVFP4's codes, which are E2M1 numbers.
pub const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
pub const LARGEST_E4M3: f32 = 448.0;

/// Returns the value of an E4M3 byte. What would be NaN counts as ±480, as it does on the GPU.
pub fn e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (u32::from(byte >> 3 & 15), u32::from(byte & 7));
    let magnitude = if exponent == 0 { mantissa << 1 } else { (8 + mantissa) << exponent } as f32 / 1024.0;
    if byte < 0x80 { magnitude } else { -magnitude }
}

/// Returns the value of an E8M0 byte, which is a power of two or NaN.
pub fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

pub fn has_e4m3_nan(bytes: &[u8]) -> bool {
    // The fold has no early exit, so that it vectorises.
    bytes.iter().fold(false, |found, byte| found | (byte & 0x7f == 0x7f))
}

/// Turns NVFP4 codes as checkpoints store them, low nibble first, into those of [`Format::Nvfp4`].
pub fn repack_nvfp4(codes: &mut [u8]) {
    let spread = |four_nibbles: u32| {
        let pairs = (four_nibbles | four_nibbles << 8) & 0x00ff_00ff;
        (pairs | pairs << 4) & 0x0f0f_0f0f
    };
    const MAGNITUDES: u32 = 0x7777_7777;
    for bytes in codes.as_chunks_mut().0 {
        let word = u32::from_le_bytes(*bytes);
        // The sum carries into the place of the sign unless the magnitude is zero.
        let word = word & (MAGNITUDES | ((word & MAGNITUDES) + MAGNITUDES));
        *bytes = (spread(word & 0xffff) | spread(word >> 16) << 4).to_le_bytes();
    }
}

/// Decodes FP8 or NVFP4 rows to `[rows, columns]` in f32.
pub fn widen(format: Format, columns: u32, packed: &PackedRows) -> Vec<f32> {
    let bytes: [f32; 256] = array::from_fn(|byte| e4m3(byte as u8));
    let nibbles: [f32; 16] = array::from_fn(|code| if code < 8 { E2M1[code] } else { -E2M1[code - 8] });
    let (code_bytes, groups) = (format.code_bytes(columns) as usize, format.group_scale_bytes(columns) as usize);
    let mut weights = vec![0.0; packed.row_scales.len() * columns as usize];
    parallel::for_each(weights.chunks_mut(columns as usize).enumerate(), |(row, weights)| {
        let (codes, group_scales) = (&packed.codes[row * code_bytes..], &packed.group_scales[row * groups..]);
        for (column, weight) in weights.iter_mut().enumerate() {
            let unscaled = match format {
                Format::Fp8 => bytes[usize::from(codes[column])],
                Format::BlockFp8 { block_columns } => {
                    let scale = group_scales.as_chunks().0[column / block_columns as usize];
                    bytes[usize::from(codes[column])] * f32::from_le_bytes(scale)
                }
                _ => {
                    let code = codes[column / 8 * 4 + column % 4] >> (column & 4) & 15;
                    nibbles[usize::from(code)] * bytes[usize::from(group_scales[column / GROUP as usize])]
                }
            };
            *weight = unscaled * packed.row_scales[row];
        }
    });
    weights
}
