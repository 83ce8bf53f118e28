//! The operations of a draft that makes a whole block of tokens at once: its convolutions and its candidate selector.

use crate::Result;
use crate::gpu::{Buffer, Variant};
use crate::kernels::grid::{per_item, per_row};
use crate::kernels::sampling::logits_variant;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{MAX_SPANS, Recorder, Sampler, Scratch, Tensor};

/// The scores of a position's candidates have to fit workgroup memory.
pub const MAX_CANDIDATES: u32 = 256;

static CANDIDATES: Scratch = Scratch::new("draft candidates");

/// The two dynamic convolutions along the block that surround a sublayer.
#[derive(Clone, Copy)]
pub struct BlockConv<'a> {
    pub kernel_size: u32,
    /// So many channels share a dynamic coefficient. It divides the width.
    pub group_size: u32,
    /// The learned coefficients are `[2 sides, kernel_size, width]`.
    pub base_kernel: &'a Buffer,
    /// Each token adds `[2 sides, kernel_size, groups]` coefficients of its own to those.
    pub dynamic_kernel: &'a Tensor,
}

/// Which of a sublayer's two convolutions to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BlockConvSide {
    /// The convolution of the sublayer's input stores its result.
    Input,
    /// The convolution of the sublayer's output adds its result to the residual.
    Output,
}

/// Convolves the rows of each span.
pub fn block_conv(
    recorder: &mut Recorder,
    input: &Tensor,
    conv: BlockConv,
    side: BlockConvSide,
    output: &Tensor,
) -> Result<()> {
    let (bucket, width) = (recorder.config.bucket, input.width);
    assert!(width.is_multiple_of(conv.group_size), "groups of {} do not divide {width}", conv.group_size);
    input.assert_shape(Shape::tokens(bucket, width));
    output.assert_shape(Shape::tokens(bucket, width));
    output.assert_distinct(input);
    conv.dynamic_kernel.assert_shape(Shape::tokens(bucket, 2 * conv.kernel_size * (width / conv.group_size)));
    assert_holds(conv.base_kernel, 2 * conv.kernel_size * width, "a block convolution's base kernel");

    let variant = Variant::new("speculation/block_conv")
        .switch("ADD", side == BlockConvSide::Output)
        .int("SIDE", u32::from(side == BlockConvSide::Output))
        .int("CONV_KERNEL", conv.kernel_size)
        .int("GROUP_SIZE", conv.group_size)
        .int("WIDTH", width)
        .int("STRIDE", input.stride())
        .int("DELTA_STRIDE", conv.dynamic_kernel.stride());
    let dispatch = per_item(variant, width)
        .bind("base", conv.base_kernel)
        .bind("deltas", &conv.dynamic_kernel.buffer)
        .bind("input", &input.buffer)
        .bind("output", &output.buffer);
    recorder.push(dispatch)
}

/// Raises the logits of a position's top-k candidates by how well each follows the token before.
pub struct CandidateSelector<'a> {
    pub top_k: u32,
    /// The hidden state of each output, projected to `[rank]`. The rank is a multiple of 4.
    pub projected: &'a Tensor,
    /// The codebook for the token before is `[vocab_size, rank]`.
    pub predecessor_codebook: &'a Buffer,
    /// The codebook for the candidate is `[vocab_size, rank]`.
    pub successor_codebook: &'a Buffer,
}

/// Samples the draft tokens of each block, one after the other. The plan is run with the number of samples as its rows.
/// A sequence's samples are for consecutive rows, and follow the row with its last token.
pub fn block_draft_sampling(
    recorder: &mut Recorder,
    logits: &Tensor,
    selector: CandidateSelector,
    sampler: &Sampler,
) -> Result<()> {
    let CandidateSelector { top_k, projected, predecessor_codebook, successor_codebook } = selector;
    let (config, rank) = (recorder.config, projected.width);
    assert!(top_k <= MAX_CANDIDATES.min(logits.width) && rank.is_multiple_of(4), "{top_k} candidates of rank {rank}");
    projected.assert_shape(Shape::outputs(config.bucket, rank));
    for codebook in [predecessor_codebook, successor_codebook] {
        assert_holds(codebook, u64::from(logits.width) * u64::from(rank), "a selector's codebook");
    }

    let candidates = recorder.workspace.buffer(&CANDIDATES, 0, 8 * MAX_SPANS as u64 * u64::from(top_k))?;
    let variant_of = |file| logits_variant(config, file, logits, sampler).int("CANDIDATES", top_k);
    let find_candidates = per_row(variant_of("speculation/draft_top_k")).bind("logits", &logits.buffer);
    let variant = variant_of("speculation/block_draft_sampling")
        .int("RANK_VEC4S", rank / 4)
        .int("PROJECTED_VEC4S", projected.vec4s());
    let sample = per_row(variant)
        .bind("projected", &projected.buffer)
        .bind("predecessors", predecessor_codebook)
        .bind("successors", successor_codebook)
        .bind("truncations", &sampler.truncations)
        .bind("recent_tokens", &sampler.recent_tokens);
    for dispatch in [find_candidates, sample] {
        recorder.push(dispatch.bind("candidates", &candidates).bind("all_scores", &sampler.scores))?;
    }
    Ok(())
}
