//! Speculative decoding: draft sampling and rejection sampling.

pub(super) mod block_draft;
pub(super) mod rejection_sampling;
