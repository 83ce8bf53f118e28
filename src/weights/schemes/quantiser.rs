//! Rounds rows of weights to 8, 6, 5 or 4 bits.
//!
//! Rows do not affect each other, and every sum has a fixed order, so the bytes are the same on any machine and however
//! a matrix is cut into chunks.

use std::array;

use crate::kernels::{Codes, Format, Grouped, PackedRows, SUPER_BLOCK, Scales};
use crate::parallel;
use crate::weights::schemes::float::Float;
use crate::weights::schemes::grouped::{self, Row};
use crate::weights::schemes::scale_search::{
    FloatScales, GROUP, IntegerScales, LANES, MAGNITUDE_BITS, ROUNDER, SCALE_BIAS, SCALE_SHIFT, ScaleSet, Search,
    SimdTile, TILE, best_scales, simd_tile,
};

/// The formats between q4 and q8. Both have a scale byte for each 16 weights, and an f16 super scale for each 256.
pub const FIVE_BITS: Format = Format::Grouped(Grouped::symmetric(Codes::Integer(5), Scales::Bytes, GROUP as u32));
pub const SIX_BITS: Format = Format::Grouped(Grouped::symmetric(Codes::Integer(6), Scales::Bytes, GROUP as u32));

const _: () = assert!(TILE == SUPER_BLOCK as usize, "the groups that are searched together share a super scale");

type Group = [f32; GROUP];

const ROWS_PER_TASK: usize = 8;

/// A row whose weights are all smaller becomes zeros. Its scale would be near the subnormals, which GPUs flush.
const NEGLIGIBLE_WEIGHT: f32 = 1e-30;
/// Larger weights are clipped, so that no scale times a code is infinite.
const HUGE_WEIGHT: f32 = 1e38;

/// A column whose norm weight is zero still counts a little: a tied head's rows are also embeddings, which no norm
/// scales.
const LEAST_IMPORTANCE: f32 = 1e-6;

/// A super scale gives its largest group this scale, which leaves room for the search to go up to 127.
const LARGEST_COVERING_SCALE: f32 = 108.0;
/// A row's super scales differ by at most this factor, so that all are normal numbers in f16.
const SUPER_SCALE_RANGE: f32 = 256.0;
/// These bits of an f32 are the ones that an f16 has too.
const F16_PRECISION: u32 = !0x1fff;

pub struct Quantiser {
    format: Format,
    columns: u32,
    /// This is the cost of a squared error in each column, which is at most 1.
    importance: Vec<SimdTile>,
    search: Search,
}

impl Quantiser {
    /// The formats that a quantiser can write.
    pub const FORMATS: [Format; 4] = [Format::Q4, FIVE_BITS, SIX_BITS, Format::Q8];

    /// Makes a quantiser that knows nothing of the matrix's inputs but `input_norm_weight`, `[columns]`, which
    /// multiplies them, and with them each column's error.
    pub fn new(format: Format, columns: u32, input_norm_weight: Option<&[f32]>) -> Self {
        let norm_weights = input_norm_weight.unwrap_or_default();
        let largest = largest_magnitude(norm_weights).max(f32::MIN_POSITIVE);
        let importance = norm_weights.iter().map(|it| ((it / largest) * (it / largest)).max(LEAST_IMPORTANCE));
        Self::with_importance(format, columns, importance.collect(), Search::Quick)
    }

    /// Makes a quantiser for columns whose `importance`, from 0 to 1, has been measured.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn calibrated(format: Format, importance: Vec<f32>) -> Self {
        Self::with_importance(format, importance.len() as u32, importance, Search::Exhaustive)
    }

    fn with_importance(format: Format, columns: u32, mut importance: Vec<f32>, search: Search) -> Self {
        assert!(Self::FORMATS.contains(&format), "no quantiser writes {format:?}");
        importance.resize((columns as usize).next_multiple_of(TILE), 1.0);
        Self { format, columns, importance: importance.chunks(TILE).map(simd_tile).collect(), search }
    }

    /// Quantises `stored`, which holds `[rows, columns]` finite values of the type `float`.
    pub fn pack(&self, float: Float, stored: &[u8]) -> PackedRows<'static> {
        let stored_bytes = self.columns as usize * float.bytes();
        let code_bytes = self.format.code_bytes(self.columns) as usize;
        let scale_bytes = self.format.group_scale_bytes(self.columns) as usize;
        let rows = stored.len() / stored_bytes;
        let (mut codes, mut group_scales) = (vec![0; rows * code_bytes], vec![0; rows * scale_bytes]);
        let mut row_scales = vec![0.0; rows];

        let tasks = stored
            .chunks(ROWS_PER_TASK * stored_bytes)
            .zip(codes.chunks_mut(ROWS_PER_TASK * code_bytes))
            .zip(group_scales.chunks_mut(ROWS_PER_TASK * scale_bytes))
            .zip(row_scales.chunks_mut(ROWS_PER_TASK));
        parallel::for_each(tasks, |(((stored, codes), group_scales), row_scales)| {
            let mut weights = vec![0.0; self.importance.len() * TILE];
            let read = |row: usize, weights: &mut [f32]| {
                float.widen_into(&stored[row * stored_bytes..][..stored_bytes], weights);
            };
            if let Format::Grouped(format) = self.format {
                let packed = grouped::pack(format, self.columns, row_scales.len(), |number, row| {
                    read(number, &mut weights);
                    parallel::on_widest_vectors(
                        #[inline(always)]
                        || match self.format {
                            FIVE_BITS => self.fill_row::<IntegerScales<5>>(&mut weights, row),
                            _ => self.fill_row::<IntegerScales<6>>(&mut weights, row),
                        },
                    );
                });
                let packed = packed.expect("huge weights are clipped");
                codes.copy_from_slice(&packed.codes);
                group_scales.copy_from_slice(&packed.group_scales);
                row_scales.copy_from_slice(&packed.row_scales);
                return;
            }
            for (row, row_scale) in row_scales.iter_mut().enumerate() {
                read(row, &mut weights);
                let codes = &mut codes[row * code_bytes..][..code_bytes];
                let group_scales = &mut group_scales[row * scale_bytes..][..scale_bytes];
                *row_scale = parallel::on_widest_vectors(
                    #[inline(always)]
                    || self.pack_row(&mut weights, codes, group_scales),
                );
            }
        });
        PackedRows { codes: codes.into(), group_scales, row_scales }
    }

    /// Packs a row of q4 or q8. Returns the row scale, which puts the largest group scale near 1: a byte reaches from
    /// 1/128 to almost 2.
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
            let tiles = weights.chunks_exact(TILE).zip(&self.importance);
            for ((weights, importance), scales) in tiles.zip(group_scales.chunks_mut(LANES)) {
                scales.copy_from_slice(&best_scales::<FloatScales>(weights, importance, self.search)[..scales.len()]);
            }
            for ((group, scale), codes) in groups.iter().zip(group_scales).zip(codes.as_chunks_mut().0) {
                *codes = nibbles(nearest_codes(group, scale_value(*scale), -8.0, 7.0));
            }
        } else {
            for ((group, scale), codes) in groups.iter().zip(group_scales).zip(codes.as_chunks_mut().0) {
                *scale = covering_q8_scale(group);
                *codes = nearest_codes(group, scale_value(*scale), -127.0, 127.0);
            }
        }
        row_scale
    }

    /// Sets the codes, the scales and the super scales of a row of five or six bits.
    #[inline(always)]
    fn fill_row<S: ScaleSet>(&self, weights: &mut [f32], row: &mut Row) {
        let row_largest = largest_magnitude(weights).min(HUGE_WEIGHT);
        if row_largest < NEGLIGIBLE_WEIGHT {
            row.codes.fill(S::HALF_RANGE as u8);
            row.scales.fill(0.0);
            row.super_scales.fill([0.0; 2]);
            return;
        }
        let outputs = row.codes.chunks_mut(TILE).zip(row.scales.chunks_mut(LANES)).zip(&mut row.super_scales);
        let inputs = weights.chunks_exact_mut(TILE).zip(&self.importance);
        for ((weights, importance), ((codes, scales), super_scales)) in inputs.zip(outputs) {
            let largest = largest_magnitude(weights).clamp(row_largest / SUPER_SCALE_RANGE, row_largest);
            let super_scale = largest / (S::HALF_RANGE * LARGEST_COVERING_SCALE);
            *super_scales = [f32::from_bits(super_scale.to_bits() & F16_PRECISION), 0.0];
            let inverse = super_scales[0].recip();
            weights.iter_mut().for_each(|weight| *weight *= inverse);

            let bytes = best_scales::<S>(weights, importance, self.search);
            let groups = weights.as_chunks::<GROUP>().0.iter().zip(bytes);
            for (((group, byte), scale), codes) in groups.zip(scales).zip(codes.as_chunks_mut::<GROUP>().0) {
                *scale = S::value(byte.into());
                let signed = nearest_codes(group, *scale, -S::HALF_RANGE, S::HALF_RANGE - 1.0);
                *codes = array::from_fn(|at| signed[at].wrapping_add(S::HALF_RANGE as u8));
            }
        }
    }
}

/// Returns the value of a group scale's byte in q4 or q8.
#[inline(always)]
pub fn scale_value(byte: u8) -> f32 {
    FloatScales::value(byte.into())
}

/// Returns the smallest scale that clips nothing.
#[inline(always)]
fn covering_q8_scale(group: &Group) -> u8 {
    let step = (largest_magnitude(group) / 127.0).to_bits().div_ceil(1 << SCALE_SHIFT) as i32 - SCALE_BIAS;
    step.clamp(0, MAGNITUDE_BITS.into()) as u8
}

/// Returns the codes in two's complement.
#[inline(always)]
fn nearest_codes(group: &Group, scale: f32, lowest: f32, highest: f32) -> [u8; GROUP] {
    let inverse = scale.recip();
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
    use crate::weights::testing::{bell_curve, dequantise, seeded};

    fn quantise(format: Format, columns: u32, weights: &[f32]) -> PackedRows<'static> {
        Quantiser::new(format, columns, None).pack(Float::F32, bytemuck::cast_slice(weights))
    }

    fn squared_error(weights: &[f32], packed: &PackedRows, norm_weight: &[f32]) -> f32 {
        squared_error_in(Format::Q4, weights, packed, norm_weight)
    }

    fn squared_error_in(format: Format, weights: &[f32], packed: &PackedRows, norm_weight: &[f32]) -> f32 {
        let restored = dequantise(format, norm_weight.len() as u32, packed);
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

    #[test]
    fn each_bit_more_takes_about_three_quarters_off_the_squared_error() {
        let weights = bell_curve(3, 16 * 600);
        let errors = [Format::Q4, FIVE_BITS, SIX_BITS]
            .map(|format| squared_error_in(format, &weights, &quantise(format, 600, &weights), &[1.0; 600]));
        assert!(errors[1] < 0.28 * errors[0] && errors[2] < 0.28 * errors[1], "{errors:?}");
    }

    #[test]
    fn calibration_keeps_the_small_weights_of_a_column_with_huge_inputs() {
        let mut weights = bell_curve(4, 32 * 64);
        weights.iter_mut().skip(5).step_by(64).for_each(|weight| *weight *= 0.05);
        let inputs: Vec<f32> = (0..64).map(|column| if column == 5 { 1.0 } else { 1e-3 }).collect();
        for format in [Format::Q4, FIVE_BITS, SIX_BITS] {
            let importance = inputs.iter().map(|input| input * input).collect();
            let [quick, calibrated] =
                [Quantiser::new(format, 64, Some(&inputs)), Quantiser::calibrated(format, importance)]
                    .map(|quantiser| quantiser.pack(Float::F32, bytemuck::cast_slice(&weights)))
                    .map(|packed| squared_error_in(format, &weights, &packed, &inputs));
            assert!(calibrated < 0.2 * quick, "{format:?}: {calibrated} {quick}");
        }
    }

    #[test]
    fn the_largest_floats_stay_finite_in_five_and_six_bits() {
        for format in [FIVE_BITS, SIX_BITS] {
            let restored = dequantise(format, 2, &quantise(format, 2, &[f32::MAX, f32::MIN]));
            assert!(restored[0] >= HUGE_WEIGHT && restored[1] <= -HUGE_WEIGHT, "{restored:?}");
            assert!(restored.iter().all(|weight| weight.is_finite()));
        }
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
            for (format, step) in [(Format::Q8, 0.54 / 127.0), (SIX_BITS, 0.05), (FIVE_BITS, 0.1), (Format::Q4, 0.2)] {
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
            weights.resize(weights.len().next_multiple_of(TILE), 0.0);
            Quantiser::new(Format::Q4, columns, None).pack_row(&mut weights, &mut codes, &mut scales);
            prop_assert_eq!((&codes[..], scales), (&widest.codes[..], widest.group_scales));
        }

        #[test]
        fn rows_pack_alike_alone_and_together(seed: u64, columns in 1..70u32, rows in 1..20usize) {
            let weights = bell_curve(seed, rows * columns as usize);
            for format in Quantiser::FORMATS {
                let alone = |row| dequantise(format, columns, &quantise(format, columns, row));
                let expected: Vec<f32> = weights.chunks(columns as usize).flat_map(alone).collect();
                prop_assert_eq!(alone(&weights), expected);
            }
        }
    }
}
