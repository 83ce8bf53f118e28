//! The element-wise operation that a matmul applies to its sums before it stores them.

use crate::gpu::Variant;
use crate::kernels::Matrix;

/// What becomes of `y = W·x + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// `output = y`
    Store,
    /// `output += y`
    Add,
    /// `output[i] = silu(y[2i]) · y[2i + 1]`
    SwiGlu,
    /// SwiGLU in which this value limits `y[2i]` from above, and `y[2i + 1]` in magnitude.
    ClampedSwiGlu(f32),
    /// `output = max(y, 0)²`
    ReluSquared,
}

impl Epilogue {
    /// Returns the width of the output of a matmul with `matrix`.
    pub fn output_width(self, matrix: &Matrix) -> u32 {
        if self.is_gated() { matrix.rows / 2 } else { matrix.rows }
    }

    pub(in crate::kernels) fn is_gated(self) -> bool {
        matches!(self, Self::SwiGlu | Self::ClampedSwiGlu(_))
    }

    /// Whether more can be added to the output afterwards, with the same result as adding it to `y`.
    pub(in crate::kernels) fn is_linear(self) -> bool {
        matches!(self, Self::Store | Self::Add)
    }

    /// Sets the switches of a kernel that imports `lib/epilogue`.
    pub(super) fn specialise(self, variant: Variant) -> Variant {
        let limit = if let Self::ClampedSwiGlu(limit) = self { Some(limit) } else { None };
        variant
            .switch("ADD", self == Self::Add)
            .switch("SWIGLU", self.is_gated())
            .switch("CLAMP", limit.is_some())
            .switch("RELU_SQUARED", self == Self::ReluSquared)
            .float("SWIGLU_LIMIT", limit.unwrap_or(0.0))
    }
}
