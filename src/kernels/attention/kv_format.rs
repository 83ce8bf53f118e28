//! How the KV cache stores its values. `shaders/lib/kv_cache.wgsl` has the layout.

use std::str::FromStr;

use crate::kernels::{BLOCK, Precision};
use crate::{Error, Result};

/// The number format of the KV cache: of keys and values, or of MLA's latents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvFormat {
    /// 32-bit floats, the default in exact precision.
    F32,
    /// 16-bit floats, the default in fast precision.
    F16,
    /// 8-bit integers with an f32 scale for each 32 values of a head, which is 9 bits a value.
    Q8,
}

impl KvFormat {
    /// Returns the format that goes with a precision, unless another is asked for.
    pub(crate) fn default_for(precision: Precision) -> Self {
        if precision == Precision::Exact { Self::F32 } else { Self::F16 }
    }

    /// Returns the format of what is never quantised. That is the indexer's keys, where rounding changes the top-k.
    pub(crate) fn unquantised(self) -> Self {
        if self == Self::Q8 { Self::F16 } else { self }
    }

    /// Returns what one head of `size` channels takes at one position.
    pub(crate) fn head_bytes(self, size: u32) -> u64 {
        let element_bytes = match self {
            Self::F32 => 16,
            Self::F16 => 8,
            Self::Q8 => 4,
        };
        element_bytes * u64::from(self.head_elements(size))
    }

    /// Returns a head's vec4s and scales. With scales the count is made even, since a kernel loads pairs of words.
    pub(super) fn head_elements(self, size: u32) -> u32 {
        if self == Self::Q8 { (size / 4 + size.div_ceil(BLOCK)).next_multiple_of(2) } else { size / 4 }
    }
}

impl FromStr for KvFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "q8" => Ok(Self::Q8),
            _ => Err(Error::request("the KV cache's format must be f32, f16 or q8")),
        }
    }
}
