//! The grouped formats: one family that holds GGUF's types and the integer releases without rounding them again.
//!
//! A row is cut into packs of 32 weights, or of 16 if codes have 8 bits. A pack's codes lie in *bit planes*. A plane
//! of `w` bits a weight is `w` words, and holds weight `4v + j` in byte `j` of word `v·w / 8`, from bit `v·w % 8`. So a
//! shift and a mask yield four neighbours.
//!
//! The buffer of codes has 16 or 8 bytes of each pack. The buffer of group scales has, for each row and in whole words:
//!
//! 1. the extra words of each pack, which hold the rest of its codes
//! 2. an entry for each group: its scale, and then its minimum or zero point, if it has one, in the same encoding
//! 3. with [`Scales::Bytes`], two f16 super scales for each [`SUPER_BLOCK`] weights
//!
//! Weights are also multiplied by their row's scale, a power of two that keeps the rest within the range of f16.

use super::format::{BLOCK, GROUP};
use crate::gpu::Variant;

/// With [`Scales::Bytes`], so many weights share their super scales.
pub const SUPER_BLOCK: u32 = 256;

/// A format in which each group of neighbouring weights has a scale, and perhaps an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grouped {
    pub codes: Codes,
    pub scales: Scales,
    /// The weights of a group: 16, or a multiple of 32. A row's last group may be short.
    pub group: u32,
    /// Only [`Codes::Integer`] can have offsets.
    pub offsets: Offsets,
}

/// What a weight's code is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// An unsigned integer `q` of 2, 3, 4, 5, 6 or 8 bits, stored as `q − 2^(bits−1)` in two's complement. Its highest
    /// 8, 4 or 2 bits are a plane in the buffer of codes, and any others are a plane in the extra words.
    Integer(u32),
    /// An index into the 16 values of ggml's IQ4 types. Each of its four bits is a plane.
    Nonlinear,
    /// An E2M1 number, laid out likewise. It counts as twice its value, which is an integer.
    E2m1,
    /// Four neighbours' magnitudes are a point of IQ3_S's grid. The buffer of codes has the low byte of each point's
    /// index, the second byte of the group's entry has the ninth bits, and the extra word is a plane of signs. A group
    /// is 32 weights and has [`Scales::Bytes`]. The grid comes before the first row in the buffer of group scales.
    Grid,
}

/// How the values of a group's entry are encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    F32,
    F16,
    /// The exponent byte of an f32. There are no offsets.
    PowerOfTwo,
    /// Signed bytes. The first super scale multiplies the scale, and the second the minimum. There are no zero points.
    Bytes,
}

/// Where a group's codes have their zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offsets {
    /// `weight = scale · (q − 2^(bits−1))`, or the scale times the value of a code that is not an integer.
    None,
    /// `weight = scale · q + minimum`
    Minimum,
    /// `weight = scale · (q − zero point)`
    ZeroPoint,
}

/// Where the parts of a row lie in the buffer of group scales, in words from the row's start.
#[derive(Clone, Copy, Debug)]
pub struct ScaleRow {
    pub first_entry: u64,
    pub first_super_scale: u64,
    pub length: u64,
}

impl Codes {
    /// Returns the values of the 16 codes, if they index a table.
    pub fn table(self) -> Option<&'static [i8; 16]> {
        match self {
            Self::Nonlinear => Some(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]),
            Self::E2m1 => Some(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),
            Self::Integer(_) | Self::Grid => None,
        }
    }

    /// Returns the bits of a weight that are in the buffer of codes, and those that are in the extra words.
    pub fn split_bits(self) -> [u32; 2] {
        match self {
            Self::Integer(bits) => [1 << bits.ilog2(), bits - (1 << bits.ilog2())],
            Self::Nonlinear | Self::E2m1 => [4, 0],
            Self::Grid => [2, 1],
        }
    }

    /// Returns the largest magnitude that a code has before it is scaled.
    pub fn largest(self) -> f32 {
        match self {
            Self::Integer(bits) => (1 << (bits - 1)) as f32,
            Self::Nonlinear => 127.0,
            Self::E2m1 => 12.0,
            Self::Grid => 15.0,
        }
    }
}

impl Scales {
    pub fn bytes(self) -> u32 {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
            Self::PowerOfTwo | Self::Bytes => 1,
        }
    }
}

impl Grouped {
    pub const Q4_0: Self = Self::symmetric(Codes::Integer(4), Scales::F16, 32);
    pub const Q5_0: Self = Self::symmetric(Codes::Integer(5), Scales::F16, 32);
    pub const Q5_1: Self = Self { offsets: Offsets::Minimum, ..Self::Q5_0 };
    pub const Q8_0: Self = Self::symmetric(Codes::Integer(8), Scales::F16, 32);
    pub const Q3_K: Self = Self::symmetric(Codes::Integer(3), Scales::Bytes, 16);
    pub const Q4_K: Self = Self { offsets: Offsets::Minimum, ..Self::symmetric(Codes::Integer(4), Scales::Bytes, 32) };
    pub const Q5_K: Self = Self { codes: Codes::Integer(5), ..Self::Q4_K };
    pub const Q6_K: Self = Self::symmetric(Codes::Integer(6), Scales::Bytes, 16);
    pub const IQ3_S: Self = Self::symmetric(Codes::Grid, Scales::Bytes, 32);
    pub const IQ4_NL: Self = Self::symmetric(Codes::Nonlinear, Scales::F16, 32);
    pub const IQ4_XS: Self = Self::symmetric(Codes::Nonlinear, Scales::Bytes, 32);
    pub const MXFP4: Self = Self::symmetric(Codes::E2m1, Scales::PowerOfTwo, 32);

    /// Describes a format without offsets.
    pub const fn symmetric(codes: Codes, scales: Scales, group: u32) -> Self {
        Self { codes, scales, group, offsets: Offsets::None }
    }

    pub fn pack_weights(self) -> u32 {
        if self.codes == Codes::Integer(8) { GROUP } else { BLOCK }
    }

    /// Returns the number of groups in a padded row.
    pub fn groups(self, columns: u32) -> u32 {
        columns.next_multiple_of(BLOCK).div_ceil(self.group)
    }

    pub fn entry_bytes(self) -> u32 {
        self.scales.bytes() * if self.offsets != Offsets::None || self.codes == Codes::Grid { 2 } else { 1 }
    }

    pub fn scale_row(self, columns: u32) -> ScaleRow {
        let extra_words = u64::from(self.codes.split_bits()[1]);
        let first_entry = u64::from(columns.div_ceil(BLOCK)) * extra_words;
        let entry_words = (u64::from(self.groups(columns)) * u64::from(self.entry_bytes())).div_ceil(4);
        let super_blocks = if self.scales == Scales::Bytes { columns.div_ceil(SUPER_BLOCK) } else { 0 };
        // A driver loads two extra words at once if they are aligned.
        let length = (first_entry + entry_words + u64::from(super_blocks)).next_multiple_of(extra_words.max(1));
        ScaleRow { first_entry, first_super_scale: first_entry + entry_words, length }
    }

    /// Gives the decoder its switches and constants.
    pub(super) fn specialise(self, mut variant: Variant, columns: u32) -> Variant {
        let ([code_bits, extra_bits], row) = (self.codes.split_bits(), self.scale_row(columns));
        if let Some(table) = self.codes.table() {
            for (name, values) in ["TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"].into_iter().zip(table.as_chunks().0) {
                variant = variant.int(name, u32::from_le_bytes(values.map(i8::cast_unsigned)));
            }
        }
        variant
            .switch("GROUPED", true)
            .switch("NARROW_PACKS", code_bits == 2)
            .switch("EXPANDED", !matches!(self.codes, Codes::Integer(_)))
            .switch("TABLE", self.codes.table().is_some())
            .switch("GRID", self.codes == Codes::Grid)
            .switch("WIDE_GROUPS", self.group > GROUP && self.pack_weights() > GROUP)
            .switch("F32_SCALES", self.scales == Scales::F32)
            .switch("POWER_SCALES", self.scales == Scales::PowerOfTwo)
            .switch("BYTE_SCALES", self.scales == Scales::Bytes)
            .switch("OFFSETS", self.offsets != Offsets::None)
            .switch("ZERO_POINTS", self.offsets == Offsets::ZeroPoint)
            .int("CODE_BITS", code_bits + extra_bits)
            .int("PACK_WEIGHTS", self.pack_weights())
            .int("GROUP_WEIGHTS", self.group)
            .int("EXTRA_WORDS", extra_bits)
            .int("ENTRY_BYTES", self.entry_bytes())
            .int("FIRST_ENTRY_WORD", row.first_entry as u32)
            .int("FIRST_SUPER_WORD", row.first_super_scale as u32)
            .int("SCALE_ROW_WORDS", row.length as u32)
    }
}
