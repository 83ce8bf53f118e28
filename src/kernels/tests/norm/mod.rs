//! Norms, fused with residual connections and activation quantisation.

pub(super) mod add_normed_slices;
mod layer_norm;
mod post_norm_residual;
pub(super) mod residual_scale_norm;
