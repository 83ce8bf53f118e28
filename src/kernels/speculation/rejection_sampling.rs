//! The end of a round: which proposals stand.

use crate::gpu::Dispatch;
use crate::kernels::{Extent, Recorder, Sampler, Tensor};

impl Recorder<'_> {
    /// Follows the round's [`sample`](Self::sample). Draws that do not count become `TOKEN_FED`, and each of the step's
    /// spans is cut to the rows that are kept.
    pub fn accept(&mut self, logits: &Tensor, sampler: &Sampler) {
        let [(judge, _), (accept, _)] =
            ["speculation/rejection_sampling", "speculation/accept_tokens"].map(|file| self.on_logits(file, logits));
        let judge = Self::per_row(judge).bind("all_scores", &sampler.scores).bind("laws", &sampler.laws);
        let accept = Dispatch::new(accept, |extent: &Extent| [extent.spans, 1, 1])
            .bind("verified", &self.workspace.step)
            .bind("seen", &sampler.seen);
        for dispatch in [judge, accept] {
            self.push(dispatch.bind("recent", &sampler.recent).bind("drawn", &sampler.drawn));
        }
    }
}
