//! Sums that several workgroups of one dispatch share, as `shaders/lib/split_sum.wgsl` computes them.
//!
//! One workgroup reads only about a hundredth of a large GPU's bandwidth. So a kernel whose few workgroups have many
//! weights to read ends sooner if each is cut into parts, and this joins the parts without a second dispatch.

use super::{DynamicDims, Recorder, Scratch};
use crate::Result;
use crate::gpu::Dispatch;

static TERMS: Scratch = Scratch::new("terms of split sums");

/// The shape of a kernel's split sums.
#[derive(Clone, Copy)]
pub(super) struct SplitSum {
    pub sums_per_row: u32,
    /// The workgroups that share one sum.
    pub parts: u32,
    /// The threads of a workgroup, each of which adds up one value.
    pub threads: u32,
}

impl SplitSum {
    /// Completes the dispatch of a kernel that imports `lib/split_sum`.
    pub fn bind(self, recorder: &mut Recorder, mut dispatch: Dispatch<DynamicDims>) -> Result<Dispatch<DynamicDims>> {
        let sums = u64::from(recorder.config.bucket.capacity() * self.sums_per_row);
        let sum_words = u64::from((self.parts + 1) * self.threads);
        // Every dispatch leaves the buffer as zeros, so all can share it.
        let buffer = recorder.workspace.buffer(&TERMS, 0, 4 * sums * sum_words)?;
        dispatch.variant = dispatch.variant.int("PARTS", self.parts).int("THREADS", self.threads);
        Ok(dispatch.bind("split_sums", &buffer))
    }
}
