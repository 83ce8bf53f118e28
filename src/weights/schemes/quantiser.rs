//! Rounds rows of weights to q8 or q4.
//!
//! Rows do not affect each other, and every sum has a fixed order, so the bytes are the same on any machine and however
//! a matrix is cut into chunks.

use std::array;

use crate::kernels::{self, BLOCK, Format, PackedRows};
use crate::parallel;
use crate::weights::schemes::float::Float;

const GROUP: usize = kernels::GROUP as usize;
type Group = [f32; GROUP];

/// So many groups are worked on at once, each in a lane of the processor's vectors. No sum crosses lanes.
const LANES: usize = 16;
type Lanes = [f32; LANES];
/// A tile holds groups transposed: the first weight of each, then the second of each, and so on.
type SimdTile = [Lanes; GROUP];

const ROWS_PER_TASK: usize = 8;

/// A row whose weights are all smaller becomes zeros. Its scale would be near the subnormals, which GPUs flush.
const NEGLIGIBLE_WEIGHT: f32 = 1e-30;

/// A column whose norm weight is zero still counts a little: a tied head's rows are also embeddings, which no norm
/// scales.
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
    /// This is the cost of a squared error in each column, which is at most 1.
    importance: Vec<SimdTile>,
}

impl Quantiser {
    /// Makes a quantiser to q8 or q4. `input_norm_weight`, `[columns]`, multiplies the matrix's input, and with it each
    /// column's error.
    pub fn new(format: Format, columns: u32, input_norm_weight: Option<&[f32]>) -> Self {
        let mut importance = vec![1.0; (columns as usize).next_multiple_of(LANES * GROUP)];
        let norm_weights = input_norm_weight.unwrap_or_default();
        let largest = largest_magnitude(norm_weights).max(f32::MIN_POSITIVE);
        for (importance, norm_weight) in importance.iter_mut().zip(norm_weights) {
            *importance = ((norm_weight / largest) * (norm_weight / largest)).max(LEAST_IMPORTANCE);
        }
        Self { format, columns, importance: importance.chunks(LANES * GROUP).map(simd_tile).collect() }
    }

    /// Quantises `stored`, which holds `[rows, columns]` finite values of the type `float`.
    pub fn pack(&self, float: Float, stored: &[u8]) -> PackedRows<'static> {
        let stored_bytes = self.columns as usize * float.bytes();
        let code_bytes = self.format.code_bytes(self.columns) as usize;
        let groups = self.columns.next_multiple_of(BLOCK) as usize / GROUP;
        let rows = stored.len() / stored_bytes;
        let (mut codes, mut group_scales) = (vec![0; rows * code_bytes], vec![0; rows * groups]);
        let mut row_scales = vec![0.0; rows];

        let tasks = stored
            .chunks(ROWS_PER_TASK * stored_bytes)
            .zip(codes.chunks_mut(ROWS_PER_TASK * code_bytes))
            .zip(group_scales.chunks_mut(ROWS_PER_TASK * groups))
            .zip(row_scales.chunks_mut(ROWS_PER_TASK));
        parallel::for_each(tasks, |(((stored, codes), group_scales), row_scales)| {
            let mut weights = vec![0.0; self.importance.len() * LANES * GROUP];
            for (row, row_scale) in row_scales.iter_mut().enumerate() {
                float.widen_into(&stored[row * stored_bytes..][..stored_bytes], &mut weights);
                let codes = &mut codes[row * code_bytes..][..code_bytes];
                let group_scales = &mut group_scales[row * groups..][..groups];
                *row_scale = parallel::on_widest_vectors(
                    #[inline(always)]
                    || self.pack_row(&mut weights, codes, group_scales),
                );
            }
        });
        PackedRows { codes: codes.into(), group_scales, row_scales }
    }

    /// Returns the row scale, which puts the largest group scale near 1: a byte reaches from 1/128 to almost 2.
    #[inline(always)]
    fn pack_row(&self, weights: &mut [f32], codes: &mut [u8], group_scales: &mut [u8]) -> f32 {
        let largest = largest_magnitude(weights);
        if largest < NEGLIGIBLE_WEIGHT {
            return 0.0;
        }
        let row_scale = largest / if self.format == Format::Q4 { 8.0 } else { 127.0 };
        let inverse = row_scale.recip();
        weights.iter_mut().for_each(|weight| *weight *= inverse);
        let groups = weights.as_chunks::<GROUP>().0;
        if self.format == Format::Q4 {
            let tiles = weights.chunks_exact(LANES * GROUP).zip(&self.importance);
            for ((weights, importance), scales) in tiles.zip(group_scales.chunks_mut(LANES)) {
                scales.copy_from_slice(&best_q4_scales(weights, importance)[..scales.len()]);
            }
            for ((group, scale), codes) in groups.iter().zip(group_scales).zip(codes.as_chunks_mut().0) {
                *codes = nibbles(nearest_codes(group, *scale, -8.0, 7.0));
            }
        } else {
            for ((group, scale), codes) in groups.iter().zip(group_scales).zip(codes.as_chunks_mut().0) {
                *scale = covering_q8_scale(group);
                *codes = nearest_codes(group, *scale, -127.0, 127.0);
            }
        }
        row_scale
    }
}

#[inline(always)]
fn simd_tile(groups: &[f32]) -> SimdTile {
    let (groups, mut simd_tile) = (&groups.as_chunks::<GROUP>().0[..LANES], SimdTile::default());
    for (lane, group) in groups.iter().enumerate() {
        simd_tile.iter_mut().zip(group).for_each(|(lanes, weight)| lanes[lane] = *weight);
    }
    simd_tile
}

/// Returns the value of a group scale's byte.
pub fn scale_value(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte & 0x80) << 24 | (u32::from(byte & 0x7f) + SCALE_BIAS as u32) << SCALE_SHIFT)
}

/// Returns the smallest scale that clips nothing.
#[inline(always)]
fn covering_q8_scale(group: &Group) -> u8 {
    let step = (largest_magnitude(group) / 127.0).to_bits().div_ceil(1 << SCALE_SHIFT) as i32 - SCALE_BIAS;
    step.clamp(0, 0x7f) as u8
}

/// Returns, for each group, the first candidate with the least weighted squared error.
#[inline(always)]
fn best_q4_scales(weights: &[f32], importance: &SimdTile) -> [u8; LANES] {
    let groups = &simd_tile(weights);
    let (mut highest, mut lowest) = ([0f32; LANES], [0f32; LANES]);
    for weights in groups {
        // `max` and `min` look out for NaN, and do not vectorise.
        for lane in 0..LANES {
            highest[lane] = if weights[lane] > highest[lane] { weights[lane] } else { highest[lane] };
            lowest[lane] = if weights[lane] < lowest[lane] { weights[lane] } else { lowest[lane] };
        }
    }
    let (mut nearest, mut signs) = ([0i32; LANES], [0u32; LANES]);
    for lane in 0..LANES {
        let is_positive = highest[lane] >= -lowest[lane];
        let full_scale = if is_positive { highest[lane] } else { -lowest[lane] } / 8.0;
        nearest[lane] = ((full_scale.to_bits() + (1 << (SCALE_SHIFT - 1))) >> SCALE_SHIFT) as i32 - SCALE_BIAS;
        signs[lane] = u32::from(is_positive);
    }
    let (mut best, mut least_errors) = ([0u32; LANES], [f32::INFINITY; LANES]);
    for (steps, sign) in Q4_CANDIDATES {
        let (mut bytes, mut scales) = ([0u32; LANES], [0f32; LANES]);
        for lane in 0..LANES {
            bytes[lane] = (nearest[lane] + steps).clamp(0, 0x7f) as u32 | (signs[lane] ^ u32::from(sign < 0)) << 7;
            scales[lane] = scale_value(bytes[lane] as u8);
        }
        let errors = squared_q4_errors(groups, importance, &scales);
        for lane in 0..LANES {
            let is_better = errors[lane] < least_errors[lane];
            best[lane] = if is_better { bytes[lane] } else { best[lane] };
            least_errors[lane] = if is_better { errors[lane] } else { least_errors[lane] };
        }
    }
    best.map(|byte| byte as u8)
}

#[inline(always)]
fn squared_q4_errors(groups: &SimdTile, importance: &SimdTile, scales: &Lanes) -> Lanes {
    let inverses: Lanes = array::from_fn(|lane| scales[lane].recip());
    let mut sums = [0.0; LANES];
    for (weights, importance) in groups.iter().zip(importance) {
        for lane in 0..LANES {
            let exact = weights[lane] * inverses[lane];
            let miss = exact - (exact.clamp(-8.0, 7.0) + ROUNDER - ROUNDER);
            sums[lane] += miss * miss * importance[lane];
        }
    }
    array::from_fn(|lane| sums[lane] * scales[lane] * scales[lane])
}

#[inline(always)]
fn nearest_codes(group: &Group, scale: u8, lowest: f32, highest: f32) -> [u8; GROUP] {
    let inverse = scale_value(scale).recip();
    array::from_fn(|at| ((group[at] * inverse).clamp(lowest, highest) + ROUNDER).to_bits() as u8)
}

#[inline(always)]
fn nibbles(codes: [u8; GROUP]) -> [u8; GROUP / 2] {
    array::from_fn(|byte| {
        let low = byte / 4 * 8 + byte % 4;
        codes[low] & 0xf | codes[low + 4] << 4
    })
}

/// Compares bits, because a maximum of floats does not vectorise.
#[inline(always)]
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::weights::testing::{bell_curve, dequantise, quantise, seeded};

    fn squared_error(weights: &[f32], packed: &PackedRows, norm_weight: &[f32]) -> f32 {
        let restored = dequantise(Format::Q4, norm_weight.len() as u32, packed);
        weights
            .iter()
            .zip(restored)
            .zip(norm_weight.iter().cycle())
            .map(|((a, b), norm_weight)| ((a - b) * norm_weight).powi(2))
            .sum()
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
        let norm_weight: Vec<f32> = (0..64).map(|column| if column % 16 == 3 { -10.0 } else { 1.0 }).collect();
        let informed =
            Quantiser::new(Format::Q4, 64, Some(&norm_weight)).pack(Float::F32, bytemuck::cast_slice(&weights));
        let blind = quantise(Format::Q4, 64, &weights);
        assert!(squared_error(&weights, &informed, &norm_weight) < 0.6 * squared_error(&weights, &blind, &norm_weight));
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
        fn the_width_of_the_vectors_changes_no_byte(seed: u64, columns in 1..600u32) {
            let mut weights = bell_curve(seed, columns as usize);
            let widest = quantise(Format::Q4, columns, &weights);
            let (mut codes, mut scales) = (vec![0; widest.codes.len()], vec![0; widest.group_scales.len()]);
            weights.resize(weights.len().next_multiple_of(LANES * GROUP), 0.0);
            Quantiser::new(Format::Q4, columns, None).pack_row(&mut weights, &mut codes, &mut scales);
            prop_assert_eq!((&codes[..], scales), (&widest.codes[..], widest.group_scales));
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
