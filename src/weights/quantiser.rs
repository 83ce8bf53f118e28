//! Rounds rows of weights to q8 or q4.
//!
//! Rows do not affect each other, and every sum has a fixed order, so the bytes are the same on any machine and however
//! a matrix is cut into pieces.

use std::array;

use super::float::Float;
use super::parallel;
use crate::kernels::{self, BLOCK, Format, PackedRows};

const GROUP: usize = kernels::GROUP as usize;
type Group = [f32; GROUP];

const ROWS_PER_TASK: usize = 8;

/// A row whose weights are all smaller becomes zeros. Its scale would be near the subnormals, which GPUs flush.
const NEGLIGIBLE_WEIGHT: f32 = 1e-30;

/// A column whose gain is zero still counts a little: a tied head's rows are also embeddings, which no gain scales.
const LEAST_IMPORTANCE: f32 = 1e-6;

/// Adding 1.5 · 2²³ rounds a small f32 to a whole number, and leaves it as two's complement in the low bits. Unlike
/// `round` and `as`, this vectorises on every target.
const ROUNDER: f32 = 12_582_912.0;

/// The q4 scales that are tried, as `(steps, sign)`. Steps of 3 to 6% count from the scale that codes the group's
/// extreme weight as −8. With the sign flipped, that weight goes to the short side of the range, which ends at 7.
const Q4_CANDIDATES: [(i32, i32); 12] =
    [(0, 1), (1, 1), (-1, 1), (2, 1), (-2, 1), (3, 1), (-3, 1), (4, 1), (2, -1), (3, -1), (4, -1), (5, -1)];

/// A scale byte without its sign is the bits 19 to 25 of an f32, less this.
const SCALE_BIAS: i32 = (127 - 7) << 4;
const SCALE_SHIFT: u32 = 19;

pub struct Quantiser {
    format: Format,
    columns: u32,
    /// `[padded columns]`: what a squared error in each column costs, at most 1.
    importance: Vec<f32>,
}

impl Quantiser {
    /// `format` is q8 or q4. `input_gain`, `[columns]`, multiplies the matrix's input, and with it each column's error.
    pub fn new(format: Format, columns: u32, input_gain: Option<&[f32]>) -> Self {
        let mut importance = vec![1.0; columns.next_multiple_of(BLOCK) as usize];
        let gains = input_gain.unwrap_or_default();
        let largest = largest_magnitude(gains).max(f32::MIN_POSITIVE);
        for (importance, gain) in importance.iter_mut().zip(gains) {
            *importance = ((gain / largest) * (gain / largest)).max(LEAST_IMPORTANCE);
        }
        Self { format, columns, importance }
    }

    /// `stored` is `[rows, columns]` finite values of the type `float`.
    pub fn pack(&self, float: Float, stored: &[u8]) -> PackedRows<'static> {
        let stored_bytes = self.columns as usize * float.bytes();
        let code_bytes = self.format.code_bytes(self.columns) as usize;
        let groups = self.importance.len() / GROUP;
        let rows = stored.len() / stored_bytes;
        let (mut codes, mut group_scales) = (vec![0; rows * code_bytes], vec![0; rows * groups]);
        let mut row_scales = vec![0.0; rows];

        let tasks = stored
            .chunks(ROWS_PER_TASK * stored_bytes)
            .zip(codes.chunks_mut(ROWS_PER_TASK * code_bytes))
            .zip(group_scales.chunks_mut(ROWS_PER_TASK * groups))
            .zip(row_scales.chunks_mut(ROWS_PER_TASK));
        parallel::for_each(tasks, |(((stored, codes), group_scales), row_scales)| {
            let mut weights = vec![0.0; self.importance.len()];
            for (row, row_scale) in row_scales.iter_mut().enumerate() {
                float.widen_into(&stored[row * stored_bytes..][..stored_bytes], &mut weights);
                let codes = &mut codes[row * code_bytes..][..code_bytes];
                *row_scale = self.pack_row(&weights, codes, &mut group_scales[row * groups..][..groups]);
            }
        });
        PackedRows { codes: codes.into(), group_scales, row_scales }
    }

    /// Returns the row scale, which puts the largest group scale near 1: a byte reaches from 1/128 to almost 2.
    fn pack_row(&self, weights: &[f32], codes: &mut [u8], group_scales: &mut [u8]) -> f32 {
        let largest = largest_magnitude(weights);
        if largest < NEGLIGIBLE_WEIGHT {
            return 0.0;
        }
        let row_scale = largest / if self.format == Format::Q4 { 8.0 } else { 127.0 };
        let inverse = row_scale.recip();
        let groups = weights.as_chunks::<GROUP>().0.iter().map(|group| array::from_fn(|at| group[at] * inverse));
        for (index, (group, scale)) in groups.zip(group_scales).enumerate() {
            if self.format == Format::Q4 {
                *scale = best_q4_scale(&group, &self.importance.as_chunks().0[index]);
                codes.as_chunks_mut().0[index] = nibbles(nearest_codes(&group, *scale, -8.0, 7.0));
            } else {
                *scale = covering_q8_scale(&group);
                codes.as_chunks_mut().0[index] = nearest_codes(&group, *scale, -127.0, 127.0);
            }
        }
        row_scale
    }
}

/// The value of a group scale's byte.
pub fn scale_value(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte & 0x80) << 24 | (u32::from(byte & 0x7f) + SCALE_BIAS as u32) << SCALE_SHIFT)
}

/// The smallest scale that clips nothing.
fn covering_q8_scale(group: &Group) -> u8 {
    let step = (largest_magnitude(group) / 127.0).to_bits().div_ceil(1 << SCALE_SHIFT) as i32 - SCALE_BIAS;
    step.clamp(0, 0x7f) as u8
}

/// The candidate with the least weighted squared error. Each candidate has a vector lane, so no sum crosses lanes.
fn best_q4_scale(group: &Group, importance: &Group) -> u8 {
    const COUNT: usize = Q4_CANDIDATES.len();
    let largest = largest_magnitude(group);
    let nearest_step = (((largest / 8.0).to_bits() + (1 << (SCALE_SHIFT - 1))) >> SCALE_SHIFT) as i32 - SCALE_BIAS;
    let extreme_is_positive = group.iter().fold(false, |found, &weight| found | (weight == largest));
    let bytes: [u8; COUNT] = array::from_fn(|lane| {
        let (steps, sign) = Q4_CANDIDATES[lane];
        (nearest_step + steps).clamp(0, 0x7f) as u8 | u8::from(extreme_is_positive == (sign > 0)) << 7
    });
    let scales: [f32; COUNT] = array::from_fn(|lane| scale_value(bytes[lane]));
    let errors = squared_q4_errors(group, importance, &scales);
    // Errors are not negative, so their bits order as they do.
    (0..COUNT).min_by_key(|&lane| errors[lane].to_bits()).map_or(0, |lane| bytes[lane])
}

/// Inlined into its caller, this is unrolled into scalar code.
#[inline(never)]
fn squared_q4_errors<const N: usize>(group: &Group, importance: &Group, scales: &[f32; N]) -> [f32; N] {
    let inverses: [f32; N] = array::from_fn(|lane| scales[lane].recip());
    let mut sums = [0.0; N];
    for (weight, importance) in group.iter().zip(importance) {
        for (sum, inverse) in sums.iter_mut().zip(&inverses) {
            let exact = weight * inverse;
            let miss = exact - (exact.clamp(-8.0, 7.0) + ROUNDER - ROUNDER);
            *sum += miss * miss * importance;
        }
    }
    array::from_fn(|lane| sums[lane] * scales[lane] * scales[lane])
}

fn nearest_codes(group: &Group, scale: u8, lowest: f32, highest: f32) -> [u8; GROUP] {
    let inverse = scale_value(scale).recip();
    array::from_fn(|at| ((group[at] * inverse).clamp(lowest, highest) + ROUNDER).to_bits() as u8)
}

fn nibbles(codes: [u8; GROUP]) -> [u8; GROUP / 2] {
    array::from_fn(|byte| {
        let low = byte / 4 * 8 + byte % 4;
        codes[low] & 0xf | codes[low + 4] << 4
    })
}

/// Compares bits, because a maximum of floats does not vectorise.
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::testing::{bell_curve, dequantise, quantise, seeded};
    use super::*;

    fn squared_error(weights: &[f32], packed: &PackedRows, gain: &[f32]) -> f32 {
        let restored = dequantise(Format::Q4, gain.len() as u32, packed);
        weights.iter().zip(restored).zip(gain.iter().cycle()).map(|((a, b), gain)| ((a - b) * gain).powi(2)).sum()
    }

    #[test]
    fn scale_bytes_mean_what_the_format_says() {
        for byte in 0..=u8::MAX {
            let magnitude = (1.0 + f32::from(byte & 15) / 16.0) * 2f32.powi(i32::from(byte >> 4 & 7) - 7);
            assert_eq!(scale_value(byte), if byte < 128 { magnitude } else { -magnitude });
        }
    }

    #[test]
    fn q4_bytes_are_laid_out_as_the_format_says() {
        let weights: Vec<f32> = (-8..8).map(|code| code as f32 * 0.25).collect();
        let packed = quantise(Format::Q4, 16, &weights);
        assert_eq!(packed.codes[..], [0xc8, 0xd9, 0xea, 0xfb, 0x40, 0x51, 0x62, 0x73, 0, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!((packed.group_scales[0], packed.row_scales[0]), (0x70, 0.25));
    }

    #[test]
    fn q4_is_closer_than_one_scale_for_32_weights_set_by_their_extreme() {
        let weights = bell_curve(1, 64 * 256);
        let plain_error = |block: &[f32]| {
            let scale = block.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -8.0;
            block.iter().map(|weight| (weight - (weight / scale).round().min(7.0) * scale).powi(2)).sum::<f32>()
        };
        let plain: f32 = weights.chunks(32).map(plain_error).sum();
        let ratio = squared_error(&weights, &quantise(Format::Q4, 256, &weights), &[1.0; 256]) / plain;
        assert!(ratio < 0.75, "{ratio}");
    }

    #[test]
    fn q4_favours_the_columns_with_a_large_gain() {
        let weights = bell_curve(2, 64 * 64);
        let gain: Vec<f32> = (0..64).map(|column| if column % 16 == 3 { -10.0 } else { 1.0 }).collect();
        let informed = Quantiser::new(Format::Q4, 64, Some(&gain)).pack(Float::F32, bytemuck::cast_slice(&weights));
        let blind = quantise(Format::Q4, 64, &weights);
        assert!(squared_error(&weights, &informed, &gain) < 0.6 * squared_error(&weights, &blind, &gain));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn errors_are_within_a_step_at_any_magnitude(
            seed: u64, columns in 1..100u32, exponent in -140..120, outlier in 1.0..50f32, zeros in 0..40usize,
        ) {
            let mut weights = bell_curve(seed, columns as usize);
            weights[0] *= outlier;
            weights.iter_mut().for_each(|weight| *weight *= 2f64.powi(exponent) as f32);
            weights.iter_mut().rev().take(zeros).for_each(|weight| *weight = 0.0);
            let row_largest = largest_magnitude(&weights);
            for (format, step) in [(Format::Q8, 0.54 / 127.0), (Format::Q4, 0.2)] {
                let restored = dequantise(format, columns, &quantise(format, columns, &weights));
                for (group, restored) in weights.chunks(GROUP).zip(restored.chunks(GROUP)) {
                    let bound = largest_magnitude(group).max(row_largest / 128.0) * step + NEGLIGIBLE_WEIGHT;
                    prop_assert!(group.iter().zip(restored).all(|(a, b)| (a - b).abs() <= bound), "{format:?}");
                }
            }
        }

        #[test]
        fn rows_pack_alike_alone_and_together(seed: u64, columns in 1..70u32, rows in 1..20usize) {
            let weights = bell_curve(seed, rows * columns as usize);
            for format in [Format::Q8, Format::Q4] {
                let alone = |row| dequantise(format, columns, &quantise(format, columns, row));
                let expected: Vec<f32> = weights.chunks(columns as usize).flat_map(alone).collect();
                prop_assert_eq!(alone(&weights), expected);
            }
        }
    }
}
