//! Sampling and log-probabilities.

pub(super) mod sampler;
