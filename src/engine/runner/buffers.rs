//! The buffers through which the host and the plans of a step talk to one another.

use crate::Result;
use crate::gpu::{Allocator, Caps};
use crate::kernels::{BLOCK, Bucket, CopyList, MAX_ROWS, MAX_VERIFY_ROWS, Sampler, Tensor};

/// The logits of one step take at most this, unless a row for each sequence takes more.
const LOGIT_BYTES: u64 = 64 << 20;
/// The large-batch matmuls work on tiles of up to so many rows, which must all exist.
const OUTPUT_TILE: usize = 128;

/// What the sizes of the [`StepBuffers`] follow, besides the numbers of sequences and of outputs.
#[derive(Clone, Copy, Debug)]
pub struct StepBufferShape {
    pub hidden_size: u32,
    pub vocab_size: u32,
    /// Whether the device has the LM head. The others have no logits and sample nothing.
    pub has_head: bool,
    /// Whether the model has a draft that runs on the GPU, as n-gram look-up does not.
    pub has_drafter: bool,
    /// Whether steps may verify draft tokens.
    pub speculates: bool,
}

impl StepBufferShape {
    /// The most rows of one step that get logits: a whole number of tiles or, if a binding does not hold more than one
    /// tile, only as many rows as the small-batch matmuls take. Each of `sequences` has a row if the binding allows.
    pub fn max_outputs(self, caps: Caps, sequences: usize) -> usize {
        let row_bytes = 4 * u64::from(self.vocab_size.next_multiple_of(BLOCK));
        let rows_in = |bytes: u64| (bytes / row_bytes) as usize;
        if rows_in(caps.binding_bytes) <= OUTPUT_TILE {
            return Bucket::MAX_SMALL as usize;
        }
        let wanted = rows_in(LOGIT_BYTES).max(sequences.next_multiple_of(OUTPUT_TILE));
        wanted.min(rows_in(caps.binding_bytes)).min(MAX_ROWS) / OUTPUT_TILE * OUTPUT_TILE
    }
}

pub struct StepBuffers {
    /// The residual stream, `[rows, hidden size]`.
    pub residual: Tensor,
    /// The logits of the step's outputs, `[outputs, vocabulary]`.
    pub logits: Tensor,
    /// The logits of the draft's last step.
    pub draft_logits: Tensor,
    pub sampler: Sampler,
    pub(super) page_copies: CopyList,
    pub(super) ring_copies: CopyList,
}

impl StepBuffers {
    pub fn new(allocator: &Allocator, shape: StepBufferShape, sequences: usize, outputs: usize) -> Result<Self> {
        let vocab_size = if shape.has_head { shape.vocab_size } else { 0 };
        let draft_rows = if shape.has_drafter { MAX_VERIFY_ROWS } else { 0 };
        Ok(Self {
            residual: Tensor::new(allocator, "the residual stream", MAX_ROWS, shape.hidden_size)?,
            logits: Tensor::new(allocator, "logits", outputs, vocab_size)?,
            draft_logits: Tensor::new(allocator, "the draft's logits", draft_rows, vocab_size)?,
            sampler: Sampler::new(allocator, sequences, Sampler::score_rows(sequences, shape.speculates), vocab_size)?,
            page_copies: CopyList::new(allocator)?,
            ring_copies: CopyList::new(allocator)?,
        })
    }
}
