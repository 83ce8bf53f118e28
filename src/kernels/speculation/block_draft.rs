//! What only a draft that proposes a whole block at once needs: its convolutions and its selector.

use crate::Result;
use crate::gpu::{Buffer, Variant};
use crate::kernels::{Epilogue, MAX_ROUND_ROWS, Recorder, Sampler, Tensor};

/// Their scores have to fit workgroup memory.
pub const MAX_CANDIDATES: u32 = 256;

/// The two convolutions around a half-layer.
#[derive(Clone, Copy)]
pub struct BlockConvolution<'a> {
    pub taps: u32,
    /// Divides the width.
    pub group_size: u32,
    /// `[2 sides, taps, width]`
    pub base: &'a Buffer,
    /// `[2 sides, taps, groups]` for each row.
    pub changes: &'a Tensor,
}

pub struct Selector<'a> {
    pub candidates: u32,
    /// `[rank]` for each output; the rank is a multiple of 4.
    pub projected: &'a Tensor,
    /// `[vocabulary, rank]` each: for the token before, and for the candidate.
    pub codebooks: [&'a Buffer; 2],
}

impl Recorder<'_> {
    /// The convolution before a half-layer stores its result, and the one after it adds.
    pub fn convolve_block(&mut self, input: &Tensor, kernel: BlockConvolution, epilogue: Epilogue, output: &Tensor) {
        let variant = Variant::new("speculation/block_conv")
            .switch("ADD", epilogue == Epilogue::Add)
            .int("SIDE", u32::from(epilogue == Epilogue::Add))
            .int("TAPS", kernel.taps)
            .int("GROUP_SIZE", kernel.group_size)
            .int("WIDTH", input.width)
            .int("STRIDE", input.stride())
            .int("CHANGE_STRIDE", kernel.changes.stride());
        let dispatch =
            Self::per_item(variant, input.width).bind("base", kernel.base).bind("changes", &kernel.changes.buffer);
        self.push(dispatch.bind("input", &input.buffer).bind("output", &output.buffer));
    }

    /// Makes the step's draws, which count as the extent's rows. A sequence's are for consecutive rows, and follow the
    /// row with its last token.
    pub fn walk(&mut self, logits: &Tensor, selector: Selector, sampler: &Sampler) -> Result<()> {
        let Selector { candidates: count, projected, codebooks } = selector;
        let candidates = self.workspace.scratch("candidates", 8 * MAX_ROUND_ROWS as u64 * u64::from(count))?;
        let [list, walk] = ["speculation/draft_top_k", "speculation/block_draft_sampling"]
            .map(|file| self.on_logits(file, logits).0.int("CANDIDATES", count));
        let list = Self::per_row(list).bind("logits", &logits.buffer);
        let walk = Self::per_row(walk.int("RANK_QUADS", projected.width / 4).int("PROJECTED_QUADS", projected.quads()))
            .bind("projected", &projected.buffer)
            .bind("predecessors", codebooks[0])
            .bind("successors", codebooks[1])
            .bind("laws", &sampler.laws)
            .bind("recent", &sampler.recent);
        for dispatch in [list, walk] {
            self.push(dispatch.bind("candidates", &candidates).bind("all_scores", &sampler.scores));
        }
        Ok(())
    }
}
