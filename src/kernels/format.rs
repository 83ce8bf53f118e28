//! How a matrix's rows are packed. `shaders/formats/` has the decoder of each format.

use super::{Codes, Grouped, IQ3_GRID};
use crate::gpu::Variant;

/// Rows of weights and of activations are padded with zeros to a multiple of this many values.
pub const BLOCK: u32 = 32;

/// So many neighbouring weights of a quantised row share one scale byte.
pub const GROUP: u32 = 16;

/// A packing of weights.
///
/// The quantised formats hold `weight = code · group scale · row scale`. A row scale is an f32. A group scale of Q8
/// or Q4 is one byte: sign (bit 7), exponent `e` (bits 6 to 4) and mantissa `m` (bits 3 to 0), worth
/// `±(1 + m/16) · 2^(e−7)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    F32,
    F16,
    Bf16,
    /// A code is a signed byte.
    Q8,
    /// A code is a two's-complement nibble. Of each four bytes, byte `b` holds weight `b` in its low nibble and weight
    /// `4 + b` in its high one, so that one mask yields four neighbours.
    Q4,
    /// A code is an E4M3 number, in which the two NaNs stand for ±480. There are no group scales.
    Fp8,
    /// The codes are those of [`Fp8`](Self::Fp8). A group is `block_columns` weights, a multiple of [`GROUP`], and its
    /// scale is an f32 of magnitude under 2.
    BlockFp8 {
        block_columns: u32,
    },
    /// A code is an E2M1 number, never a negative zero, in the nibble that it would have in [`Q4`](Self::Q4). A group
    /// scale is an E4M3 number.
    Nvfp4,
    /// Codes of 2 to 8 bits, in groups with a scale and perhaps an offset.
    Grouped(Grouped),
}

impl Format {
    /// Returns the number of weights in a pack, which is what a kernel's thread loads at once.
    pub fn pack_weights(self) -> u32 {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 8,
            Self::Q8 | Self::Fp8 | Self::BlockFp8 { .. } => 16,
            Self::Q4 | Self::Nvfp4 => 32,
            Self::Grouped(grouped) => grouped.pack_weights(),
        }
    }

    /// Whether rows come with a row scale.
    pub fn is_quantised(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Whether the decoder can give the codes as int8, for packed dot products.
    pub fn has_integer_codes(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4 | Self::Nvfp4 | Self::Grouped(_))
    }

    /// Returns the bytes that one padded row has in the buffer of codes.
    pub fn code_bytes(self, columns: u32) -> u64 {
        let bits = match self {
            Self::Grouped(grouped) => grouped.codes.split_bits()[0],
            _ => 128 / self.pack_weights(),
        };
        u64::from(columns.next_multiple_of(BLOCK)) * u64::from(bits) / 8
    }

    /// Returns the bytes that one padded row has in the buffer of group scales.
    pub fn group_scale_bytes(self, columns: u32) -> u64 {
        match self {
            Self::Q8 | Self::Q4 | Self::Nvfp4 => u64::from(columns.next_multiple_of(BLOCK) / GROUP),
            Self::BlockFp8 { block_columns } => 4 * u64::from(columns.next_multiple_of(BLOCK).div_ceil(block_columns)),
            Self::Grouped(grouped) => 4 * grouped.scale_row(columns).length,
            Self::F32 | Self::F16 | Self::Bf16 | Self::Fp8 => 0,
        }
    }

    /// Returns all the bytes that one row takes on the GPU.
    pub fn row_bytes(self, columns: u32) -> u64 {
        self.code_bytes(columns) + self.group_scale_bytes(columns) + if self.is_quantised() { 4 } else { 0 }
    }

    /// Returns the words that come before the first row in the buffer of group scales.
    pub(super) fn grid(self) -> &'static [u32] {
        if matches!(self, Self::Grouped(Grouped { codes: Codes::Grid, .. })) { &IQ3_GRID } else { &[] }
    }

    /// Gives a kernel that imports `package::format` the decoder of rows of so many `columns`.
    pub(super) fn specialise(self, variant: Variant, columns: u32) -> Variant {
        let (decoder, variant) = match self {
            Self::F32 => ("formats/f32", variant),
            Self::F16 => ("formats/f16", variant),
            Self::Bf16 => ("formats/bf16", variant),
            Self::Q8 => ("formats/q8", variant),
            Self::Q4 => ("formats/q4", variant),
            Self::Fp8 => ("formats/fp8", variant),
            Self::BlockFp8 { block_columns } => {
                ("formats/fp8", variant.switch("BLOCK_SCALES", true).int("BLOCK_COLUMNS", block_columns))
            }
            Self::Nvfp4 => ("formats/nvfp4", variant),
            Self::Grouped(grouped) => {
                ("formats/grouped", grouped.specialise(variant, columns).int("GRID_WORDS", self.grid().len() as u32))
            }
        };
        variant
            .alias("format", decoder)
            .switch("QUANTISED", self.is_quantised())
            .switch("PLAIN_CODES", matches!(self, Self::Q8 | Self::Q4 | Self::Grouped(_)))
    }
}

/// Consecutive rows of a matrix in some [`Format`]. Scales that it does not have are empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PackedRows<'a> {
    /// `[rows, code_bytes]`
    pub codes: std::borrow::Cow<'a, [u8]>,
    /// `[rows, group_scale_bytes]`
    pub group_scales: Vec<u8>,
    /// `[rows]`
    pub row_scales: Vec<f32>,
}
