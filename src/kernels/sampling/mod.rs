//! Sampling and log-probabilities, on the GPU.

mod sample;
mod sampler;

pub(super) use sample::logits_variant;
pub use sample::{logprobs, sample};
pub use sampler::{LogprobRequest, LogprobResult, MAX_TOP_LOGPROBS, Sampler, SamplerRows};
