//! The end of a verify step: which draft tokens are accepted.

use crate::Result;
use crate::gpu::Dispatch;
use crate::kernels::grid::per_row;
use crate::kernels::sampling::logits_variant;
use crate::kernels::{DynamicDims, Recorder, Sampler, Tensor};

/// Accepts or rejects the draft tokens, after the verify step's [`sample`](crate::kernels::sample). Samples after a
/// rejection become `TOKEN_PLACEHOLDER`. Each span of the step is cut to its accepted rows on the GPU, so the rollback
/// of recurrent state need not wait for the host.
pub fn rejection_sampling(recorder: &mut Recorder, logits: &Tensor, sampler: &Sampler) -> Result<()> {
    let variant_of = |file| logits_variant(recorder.config, file, logits, sampler);
    let reject = per_row(variant_of("speculation/rejection_sampling"))
        .bind("all_scores", &sampler.scores)
        .bind("truncations", &sampler.truncations);
    let accept = Dispatch::new(variant_of("speculation/accept_tokens"), |dims: &DynamicDims| [dims.spans, 1, 1])
        .bind("verified", &recorder.workspace.step)
        .bind("token_counts", &sampler.token_counts);
    for dispatch in [reject, accept] {
        recorder.push(
            dispatch.bind("recent_tokens", &sampler.recent_tokens).bind("sampled_tokens", &sampler.sampled_tokens),
        )?;
    }
    Ok(())
}
