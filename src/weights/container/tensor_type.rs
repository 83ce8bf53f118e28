//! How a stored tensor's values are encoded: one by one, or in one of ggml's quantised blocks.

use std::fmt;

use safetensors::Dtype;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const E4M3_FNUZ: &str = "F8_E4M3FNUZ";

/// The type of a stored tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TensorType {
    /// Each value stands alone. GGUF's F32, F16 and BF16 are among these.
    Scalar(Dtype),
    /// AMD's variant of FP8 E4M3, which safetensors files may hold but [`Dtype`] lacks.
    E4m3Fnuz,
    /// Each row is a whole number of blocks. The tensor's shape counts values, not blocks.
    Blocks(BlockType),
}

impl TensorType {
    /// Returns the bytes of so many consecutive values, unless they overflow or end within a byte or a block.
    pub fn bytes_of(self, values: u64) -> Option<u64> {
        let (unit_values, unit_bytes) = match self {
            Self::Scalar(dtype) if dtype.bitsize() < 8 => (8, dtype.bitsize()),
            Self::Scalar(dtype) => (1, dtype.bitsize() / 8),
            Self::E4m3Fnuz => (1, 1),
            Self::Blocks(block) => (block.values() as u64, block.bytes()),
        };
        if values.is_multiple_of(unit_values) { (values / unit_values).checked_mul(unit_bytes as u64) } else { None }
    }

    /// Returns the type that safetensors has for these values, if it has one.
    pub fn scalar(self) -> Option<Dtype> {
        if let Self::Scalar(dtype) = self { Some(dtype) } else { None }
    }
}

impl From<Dtype> for TensorType {
    fn from(dtype: Dtype) -> Self {
        Self::Scalar(dtype)
    }
}

impl PartialEq<Dtype> for TensorType {
    fn eq(&self, dtype: &Dtype) -> bool {
        *self == Self::Scalar(*dtype)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(dtype) => dtype.fmt(formatter),
            Self::E4m3Fnuz => formatter.write_str(E4M3_FNUZ),
            Self::Blocks(block) => formatter.write_str(block.name()),
        }
    }
}

/// A type is written by its name, as in the header of a safetensors file.
impl Serialize for TensorType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TensorType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match String::deserialize(deserializer)? {
            name if name == E4M3_FNUZ => Ok(Self::E4m3Fnuz),
            name => Dtype::deserialize(name.into_deserializer()).map(Self::Scalar),
        }
    }
}

/// The quantised types of ggml that are read. Each has the number that stands for it in a GGUF file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockType {
    Q4_0 = 2,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q3K = 11,
    Q4K = 12,
    Q5K = 13,
    Q6K = 14,
    Iq4Nl = 20,
    Iq3S = 21,
    Iq4Xs = 23,
    Mxfp4 = 39,
}

impl BlockType {
    pub const ALL: [Self; 12] = [
        Self::Q4_0,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq3S,
        Self::Iq4Xs,
        Self::Mxfp4,
    ];

    /// Returns the name that ggml has for the type.
    pub const fn name(self) -> &'static str {
        self.description().0
    }

    /// Returns how many values one block holds.
    pub const fn values(self) -> usize {
        self.description().1
    }

    /// Returns the bytes of one block.
    pub const fn bytes(self) -> usize {
        self.description().2
    }

    const fn description(self) -> (&'static str, usize, usize) {
        match self {
            Self::Q4_0 => ("Q4_0", 32, 18),
            Self::Q5_0 => ("Q5_0", 32, 22),
            Self::Q5_1 => ("Q5_1", 32, 24),
            Self::Q8_0 => ("Q8_0", 32, 34),
            Self::Q3K => ("Q3_K", 256, 110),
            Self::Q4K => ("Q4_K", 256, 144),
            Self::Q5K => ("Q5_K", 256, 176),
            Self::Q6K => ("Q6_K", 256, 210),
            Self::Iq4Nl => ("IQ4_NL", 32, 18),
            Self::Iq3S => ("IQ3_S", 256, 110),
            Self::Iq4Xs => ("IQ4_XS", 256, 136),
            Self::Mxfp4 => ("MXFP4", 32, 17),
        }
    }
}
