//! Speculative decoding: draft sampling and rejection sampling.

mod block_draft;
mod rejection_sampling;
mod scatter_logits;

pub use block_draft::{BlockConv, BlockConvSide, CandidateSelector, MAX_CANDIDATES, block_conv, block_draft_sampling};
pub use rejection_sampling::rejection_sampling;
pub use scatter_logits::scatter_logits;
