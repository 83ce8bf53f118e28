//! Finds, for each group of 16 weights, the scale with the least weighted squared error.
//!
//! Sixteen groups are searched at once, each in a lane of the processor's vectors. No sum crosses lanes, so the result
//! is the same with vectors of any width.

use std::array;

pub const GROUP: usize = crate::kernels::GROUP as usize;
pub const LANES: usize = 16;
/// So many neighbouring weights of a row are searched at once.
pub const TILE: usize = LANES * GROUP;

type Lanes = [f32; LANES];
/// A tile holds groups transposed: the first weight of each, then the second of each, and so on.
pub type SimdTile = [Lanes; GROUP];

/// Adding 1.5 · 2²³ rounds a small f32 to a whole number, and leaves it as two's complement in the low bits. Unlike
/// `round` and `as`, this vectorises on every target.
pub const ROUNDER: f32 = 12_582_912.0;

/// A scale is a sign, and a magnitude that these seven bits encode.
pub const MAGNITUDE_BITS: u8 = 0x7f;

/// A scale byte of q4 or q8 without its sign is the bits 19 to 25 of an f32, less this.
pub const SCALE_BIAS: i32 = (127 - 7) << 4;
pub const SCALE_SHIFT: u32 = 19;

/// The scales that a format's groups can have, as bytes of a sign and a magnitude.
pub trait ScaleSet {
    /// Codes reach from minus this to one less than this.
    const HALF_RANGE: f32;
    /// The scales that a quick search tries, as `(steps, sign)`. Steps count from the scale that gives the group's
    /// extreme weight the lowest code. With the sign flipped, that weight goes to the short side of the range.
    const CANDIDATES: [(i32, i32); 12];

    /// Encodes the magnitude that lies so many `steps` above `magnitude`. A step is about 0.4 of a code at the extreme.
    fn encode(magnitude: f32, steps: i32) -> u32;

    fn value(byte: u32) -> f32;
}

/// The floating-point scale bytes of [`Format::Q4`](crate::kernels::Format::Q4).
pub struct FloatScales;

impl ScaleSet for FloatScales {
    const HALF_RANGE: f32 = 8.0;
    const CANDIDATES: [(i32, i32); 12] =
        [(0, 1), (1, 1), (-1, 1), (2, 1), (-2, 1), (3, 1), (-3, 1), (4, 1), (2, -1), (3, -1), (4, -1), (5, -1)];

    #[inline(always)]
    fn encode(magnitude: f32, steps: i32) -> u32 {
        let nearest = ((magnitude.to_bits() + (1 << (SCALE_SHIFT - 1))) >> SCALE_SHIFT) as i32 - SCALE_BIAS;
        (nearest + steps).clamp(0, MAGNITUDE_BITS.into()) as u32
    }

    #[inline(always)]
    fn value(byte: u32) -> f32 {
        f32::from_bits((byte & 0x80) << 24 | ((byte & 0x7f) + SCALE_BIAS as u32) << SCALE_SHIFT)
    }
}

/// Whole numbers from ±1 to ±127, as the scales of codes of so many `BITS`.
pub struct IntegerScales<const BITS: u32>;

impl<const BITS: u32> ScaleSet for IntegerScales<BITS> {
    const HALF_RANGE: f32 = (1 << (BITS - 1)) as f32;
    /// Fine codes gain little by clipping.
    const CANDIDATES: [(i32, i32); 12] =
        [(0, 1), (1, 1), (-1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (2, -1), (3, -1), (4, -1), (5, -1), (6, -1)];

    #[inline(always)]
    fn encode(magnitude: f32, steps: i32) -> u32 {
        let step = magnitude * (0.4 / Self::HALF_RANGE);
        let step = if step > 1.0 { step } else { 1.0 };
        ((magnitude + steps as f32 * step).clamp(1.0, MAGNITUDE_BITS.into()) + ROUNDER).to_bits() & 0x7f
    }

    /// A magnitude of zero counts as one.
    #[inline(always)]
    fn value(byte: u32) -> f32 {
        f32::from_bits((byte & 0x80) << 24 | (((byte & 0x7f) as i32).max(1) as f32).to_bits())
    }
}

/// Which scales are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// Twelve scales are tried, near the one that just covers the group.
    Quick,
    /// All 256 are tried. That pays if the importance is measured: a column with huge inputs and small weights may be
    /// worth a scale that clips all its neighbours.
    Exhaustive,
}

#[inline(always)]
pub fn simd_tile(groups: &[f32]) -> SimdTile {
    let (groups, mut simd_tile) = (&groups.as_chunks::<GROUP>().0[..LANES], SimdTile::default());
    for (lane, group) in groups.iter().enumerate() {
        simd_tile.iter_mut().zip(group).for_each(|(lanes, weight)| lanes[lane] = *weight);
    }
    simd_tile
}

/// Returns the scale byte of each group in a [`TILE`] of `weights`: the first that is tried of those with the least
/// error. `importance` is the cost of a squared error in each column.
#[inline(always)]
pub fn best_scales<S: ScaleSet>(weights: &[f32], importance: &SimdTile, search: Search) -> [u8; LANES] {
    let groups = &simd_tile(weights);
    let mut best = Best { bytes: [0; LANES], errors: [f32::INFINITY; LANES] };
    if search == Search::Exhaustive {
        for byte in 0..=u8::MAX {
            best.consider::<S>(groups, importance, [byte.into(); LANES]);
        }
        return best.bytes.map(|byte| byte as u8);
    }

    let (mut highest, mut lowest) = ([0f32; LANES], [0f32; LANES]);
    for weights in groups {
        // `max` and `min` look out for NaN, and do not vectorise.
        for lane in 0..LANES {
            highest[lane] = if weights[lane] > highest[lane] { weights[lane] } else { highest[lane] };
            lowest[lane] = if weights[lane] < lowest[lane] { weights[lane] } else { lowest[lane] };
        }
    }
    let (mut covering, mut signs) = ([0f32; LANES], [0u32; LANES]);
    for lane in 0..LANES {
        let is_positive = highest[lane] >= -lowest[lane];
        covering[lane] = if is_positive { highest[lane] } else { -lowest[lane] } / S::HALF_RANGE;
        signs[lane] = u32::from(is_positive);
    }
    for (steps, sign) in S::CANDIDATES {
        let mut bytes = [0u32; LANES];
        for lane in 0..LANES {
            bytes[lane] = S::encode(covering[lane], steps) | (signs[lane] ^ u32::from(sign < 0)) << 7;
        }
        best.consider::<S>(groups, importance, bytes);
    }
    best.bytes.map(|byte| byte as u8)
}

/// The best scale byte so far in each lane, and its error.
struct Best {
    bytes: [u32; LANES],
    errors: Lanes,
}

impl Best {
    #[inline(always)]
    fn consider<S: ScaleSet>(&mut self, groups: &SimdTile, importance: &SimdTile, bytes: [u32; LANES]) {
        let scales: Lanes = array::from_fn(|lane| S::value(bytes[lane]));
        let inverses: Lanes = array::from_fn(|lane| scales[lane].recip());
        let mut sums = [0.0; LANES];
        for (weights, importance) in groups.iter().zip(importance) {
            for lane in 0..LANES {
                let exact = weights[lane] * inverses[lane];
                let miss = exact - (exact.clamp(-S::HALF_RANGE, S::HALF_RANGE - 1.0) + ROUNDER - ROUNDER);
                sums[lane] += miss * miss * importance[lane];
            }
        }
        for lane in 0..LANES {
            let error = sums[lane] * scales[lane] * scales[lane];
            let is_better = error < self.errors[lane];
            self.bytes[lane] = if is_better { bytes[lane] } else { self.bytes[lane] };
            self.errors[lane] = if is_better { error } else { self.errors[lane] };
        }
    }
}
