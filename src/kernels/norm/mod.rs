//! Norms, fused with residual connections and with the quantisation of activations.

mod add_normed_slices;
mod layer_norm;
mod norm_quantize;
mod post_norm_residual;
mod residual_scale_gemv;
mod residual_scale_norm;
mod split_k_norm;

pub use add_normed_slices::add_normed_slices;
pub use layer_norm::{layer_norm, layer_norm_table};
pub use norm_quantize::RmsNorm;
pub(super) use norm_quantize::norm_quantize;
pub use post_norm_residual::{
    EmbeddingBlend, ExpertBranch, NormOutputs, PostNormResidual, PostNormWeights, ResidualChange, post_norm_residual,
};
pub use residual_scale_gemv::residual_scale_gemv;
pub use residual_scale_norm::{NormKind, ResidualScaleWeights, ScaledSum, SublayerOutput, residual_scale_norm};
