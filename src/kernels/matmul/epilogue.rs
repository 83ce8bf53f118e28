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
    /// `output[i] = g · sigmoid(alpha · g) · (u + 1)`, where `g` and `u` are limited as in
    /// [`ClampedSwiGlu`](Self::ClampedSwiGlu).
    ShiftedSwiGlu { limit: f32, alpha: f32 },
    /// `output[i] = gelu(y[2i]) · y[2i + 1]`, with GELU in its tanh form.
    GeGlu,
    /// `output = gelu(y)`, with GELU in its exact form.
    Gelu,
    /// `output = max(y, 0)²`
    ReluSquared,
    /// `output = cap · tanh(y / cap)`
    SoftCap(f32),
}

impl Epilogue {
    /// Returns the width of the output of a matmul with `matrix`.
    pub fn output_width(self, matrix: &Matrix) -> u32 {
        if self.is_gated() { matrix.rows / 2 } else { matrix.rows }
    }

    pub(in crate::kernels) fn is_gated(self) -> bool {
        matches!(self, Self::SwiGlu | Self::ClampedSwiGlu(_) | Self::ShiftedSwiGlu { .. } | Self::GeGlu)
    }

    /// Whether more can be added to the output afterwards, with the same result as adding it to `y`.
    pub(in crate::kernels) fn is_linear(self) -> bool {
        matches!(self, Self::Store | Self::Add)
    }

    /// Sets the switches of a kernel that imports `lib/epilogue`.
    pub(super) fn specialise(self, variant: Variant) -> Variant {
        let (limit, alpha) = match self {
            Self::ClampedSwiGlu(limit) | Self::SoftCap(limit) => (limit, 0.0),
            Self::ShiftedSwiGlu { limit, alpha } => (limit, alpha),
            _ => (0.0, 0.0),
        };
        variant
            .switch("ADD", self == Self::Add)
            .switch("GLU", self.is_gated())
            .switch("CLAMP", matches!(self, Self::ClampedSwiGlu(_)))
            .switch("SHIFTED", matches!(self, Self::ShiftedSwiGlu { .. }))
            .switch("GELU", self == Self::GeGlu)
            .switch("EXACT_GELU", self == Self::Gelu)
            .switch("RELU_SQUARED", self == Self::ReluSquared)
            .switch("SOFT_CAP", matches!(self, Self::SoftCap(_)))
            .float("LIMIT", limit)
            .float("ALPHA", alpha)
    }
}
