//! Multi-head latent attention (MLA), and the indexer of sparse attention.

pub(super) mod indexer;
pub(super) mod latent_attention;
