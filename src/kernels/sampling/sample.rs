//! The sampling operations. They use the Gumbel-max trick, so no step sorts the vocabulary.

use super::{MAX_TOP_LOGPROBS, Sampler};
use crate::Result;
use crate::gpu::{Dispatch, Variant};
use crate::kernels::grid::{Axis, per_row};
use crate::kernels::{DynamicDims, MAX_SPANS, PlanConfig, Recorder, Scratch, Tensor};

const THREADS: u32 = 256;

static CHUNK_SUMMARIES: Scratch = Scratch::new("sampling chunks");

/// Samples the tokens that the step asks for. The plan is run with their number as its rows.
pub fn sample(recorder: &mut Recorder, logits: &Tensor, sampler: &Sampler) -> Result<()> {
    let config = recorder.config;
    // The first kernel processes the logits a chunk at a time, and the second picks a token from the chunks' summaries.
    let chunk_count = logits.vec4s().div_ceil(config.reduction_threads(THREADS));
    let chunks = recorder.workspace.buffer(&CHUNK_SUMMARIES, 0, 16 * u64::from(chunk_count) * MAX_SPANS as u64)?;
    let bind_shared = |dispatch: Dispatch<DynamicDims>| {
        dispatch
            .bind("all_scores", &sampler.scores)
            .bind("chunks", &chunks)
            .bind("token_counts", &sampler.token_counts)
            .bind("recent_tokens", &sampler.recent_tokens)
    };

    let variant = logits_variant(config, "sampling/process_logits", logits, sampler);
    let process = Dispatch::new(variant, move |dims: &DynamicDims| [chunk_count, dims.rows, 1])
        .bind("logits", &logits.buffer)
        .bind("biases", &sampler.logit_biases)
        .bind("masks", &sampler.token_masks);
    recorder.push_foldable(bind_shared(process), Axis::X)?;

    // One workgroup makes whole passes over the vocabulary, which wait for memory.
    let is_wide = !config.caps.software
        && config.caps.workgroup_threads >= 4 * THREADS
        && config.caps.workgroup_bytes >= 32 << 10;
    let threads = if is_wide { 4 * THREADS } else { THREADS };
    let pick = per_row(variant_with_threads(config, "sampling/sample_token", logits, sampler, threads))
        .bind("sampled_tokens", &sampler.sampled_tokens)
        .bind("truncations", &sampler.truncations);
    recorder.push(bind_shared(pick))
}

/// Answers the sampler's logprob requests. The plan is run with their number as its rows.
pub fn logprobs(recorder: &mut Recorder, logits: &Tensor, sampler: &Sampler) -> Result<()> {
    let variant = logits_variant(recorder.config, "sampling/logprobs", logits, sampler)
        .int("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS as u32);
    let dispatch = per_row(variant)
        .bind("logits", &logits.buffer)
        .bind("requests", &sampler.logprob_requests)
        .bind("sampled_tokens", &sampler.sampled_tokens)
        .bind("results", &sampler.logprob_results);
    recorder.push(dispatch)
}

/// Starts the variant of a kernel that reduces over the vocabulary.
#[track_caller]
pub(in crate::kernels) fn logits_variant(
    config: PlanConfig,
    file: &'static str,
    logits: &Tensor,
    sampler: &Sampler,
) -> Variant {
    variant_with_threads(config, file, logits, sampler, THREADS)
}

#[track_caller]
fn variant_with_threads(
    config: PlanConfig,
    file: &'static str,
    logits: &Tensor,
    sampler: &Sampler,
    threads: u32,
) -> Variant {
    sampler.assert_fits(logits);
    config
        .reduction(file, threads)
        .int("CHUNK_VEC4S", config.reduction_threads(THREADS))
        .int("VEC4S", logits.vec4s())
        .int("VOCABULARY", logits.width)
}
