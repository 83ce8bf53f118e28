//! How a matrix's rows are packed. `shaders/formats/` has the decoder of each format.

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
    /// A code is an E4M3 number, never NaN. There are no group scales.
    Fp8,
    /// The codes are those of [`Fp8`](Self::Fp8). A group is `block_columns` weights, a multiple of [`GROUP`], and its
    /// scale is an f32 of magnitude under 2.
    BlockFp8 {
        block_columns: u32,
    },
    /// A code is an E2M1 number, never a negative zero, in the nibble that it would have in [`Q4`](Self::Q4). A group
    /// scale is an E4M3 number.
    Nvfp4,
}

impl Format {
    /// Returns the bits of one weight's code, without its share of the scales.
    pub fn code_bits(self) -> u32 {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::Q8 | Self::Fp8 | Self::BlockFp8 { .. } => 8,
            Self::Q4 | Self::Nvfp4 => 4,
        }
    }

    /// Whether rows come with a row scale.
    pub fn is_quantised(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Whether the decoder can give the codes as int8, for packed dot products.
    pub fn has_integer_codes(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4 | Self::Nvfp4)
    }

    /// Returns the bytes of codes in one padded row.
    pub fn code_bytes(self, columns: u32) -> u64 {
        u64::from(columns.next_multiple_of(BLOCK)) * u64::from(self.code_bits()) / 8
    }

    /// Returns the bytes of group scales in one padded row.
    pub fn group_scale_bytes(self, columns: u32) -> u64 {
        match self {
            Self::Q8 | Self::Q4 | Self::Nvfp4 => u64::from(columns.next_multiple_of(BLOCK) / GROUP),
            Self::BlockFp8 { block_columns } => 4 * u64::from(columns.next_multiple_of(BLOCK).div_ceil(block_columns)),
            Self::F32 | Self::F16 | Self::Bf16 | Self::Fp8 => 0,
        }
    }

    /// Returns all the bytes that one row takes on the GPU.
    pub fn row_bytes(self, columns: u32) -> u64 {
        self.code_bytes(columns) + self.group_scale_bytes(columns) + if self.is_quantised() { 4 } else { 0 }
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
