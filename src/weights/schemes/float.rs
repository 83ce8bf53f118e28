//! The floating-point types that checkpoints store.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;

use crate::kernels::Format;
use crate::parallel;
use crate::weights::container::tensor_type::TensorType;

const BYTES_PER_TASK: usize = 1 << 18;

/// How stored values are encoded. Their bytes are little-endian and need not be aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F64,
    F32,
    F16,
    Bf16,
}

impl Float {
    pub fn of(dtype: impl Into<TensorType>) -> Option<Self> {
        match dtype.into().scalar()? {
            Dtype::F64 => Some(Self::F64),
            Dtype::F32 => Some(Self::F32),
            Dtype::F16 => Some(Self::F16),
            Dtype::BF16 => Some(Self::Bf16),
            _ => None,
        }
    }

    /// Returns the format that holds such values on the GPU, which has no f64.
    pub fn format(self) -> Format {
        match self {
            Self::F64 | Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::Bf16 => Format::Bf16,
        }
    }

    /// Returns the bytes of one stored value.
    pub fn bytes(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Decodes `bytes` into the start of `values`.
    pub fn widen_into(self, bytes: &[u8], values: &mut [f32]) {
        let values = &mut values[..bytes.len() / self.bytes()];
        match self {
            Self::F64 => {
                for (value, double) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f64::from_le_bytes(*double) as f32;
                }
            }
            Self::F32 => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            Self::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(bytes).convert_to_f32_slice(values),
            Self::Bf16 => {
                for (value, &[low, high]) in values.iter_mut().zip(bytes.as_chunks().0) {
                    *value = f32::from_bits(u32::from(u16::from_le_bytes([low, high])) << 16);
                }
            }
        }
    }

    pub fn widen(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.bytes()];
        self.widen_into(bytes, &mut values);
        values
    }

    pub fn all_finite(self, bytes: &[u8]) -> bool {
        // Infinity's bits are the exponent's. The folds have no early exit, so that they vectorise.
        let halves_finite = |bytes: &[u8], exponent: u16| {
            let halves = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
            halves.fold(true, |finite, bits| finite & (bits & exponent != exponent))
        };
        parallel::all(bytes.chunks(BYTES_PER_TASK), |bytes| match self {
            Self::F64 => self.widen(bytes).iter().all(|value| value.is_finite()),
            Self::F32 => {
                let values = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word));
                values.fold(true, |finite, value| finite & value.is_finite())
            }
            Self::F16 => halves_finite(bytes, f16::INFINITY.to_bits()),
            Self::Bf16 => halves_finite(bytes, bf16::INFINITY.to_bits()),
        })
    }

    /// Encodes the nearest values of this type.
    #[cfg(test)]
    pub fn narrow(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::F64 => values.iter().flat_map(|&value| f64::from(value).to_le_bytes()).collect(),
            Self::F32 => bytemuck::pod_collect_to_vec(values),
            Self::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_unaligned_bytes_and_finds_what_is_not_finite() {
        let values = [1.5, -0.25, 0.0, 57344.0];
        for float in [Float::F32, Float::F16, Float::Bf16] {
            let shifted = [vec![0], float.narrow(&values)].concat();
            assert_eq!(float.widen(&shifted[1..]), values);
            assert!(float.all_finite(&shifted[1..]));
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                assert!(!float.all_finite(&[vec![0; BYTES_PER_TASK], float.narrow(&[1.0, bad])].concat()));
            }
        }
    }
}
