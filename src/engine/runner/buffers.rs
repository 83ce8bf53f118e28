//! The buffers through which the host and the plans of a step talk to one another.

use crate::Result;
use crate::engine::cache::{CacheConfig, CacheSize};
use crate::engine::speculation::verify_rows;
use crate::gpu::{Allocator, Caps};
use crate::kernels::{BLOCK, Bucket, CopyList, MAX_ROWS, MAX_VERIFY_ROWS, Sampler, SamplerRows, Tensor};

/// The logits of one step take at most this, unless a row for each sequence takes more.
const LOGIT_BYTES: u64 = 64 << 20;
/// The large-batch matmuls work on tiles of up to so many rows, which must all exist.
const OUTPUT_TILE: usize = 128;

/// What the sizes of the [`StepBuffers`] follow, besides the numbers of sequences and of outputs.
#[derive(Clone, Copy, Debug)]
pub struct StepBufferShape {
    pub hidden_size: u32,
    pub vocab_size: u32,
    /// Whether the device is the engine's own. The others sample nothing, and have no logits of the whole vocabulary.
    pub samples: bool,
    /// The tokens that the device has of a sharded LM head.
    pub head_shard_size: Option<u32>,
    /// Whether the model has a draft that runs on the GPU, as n-gram look-up does not.
    pub has_drafter: bool,
    /// Whether steps may verify draft tokens.
    pub speculates: bool,
}

impl StepBufferShape {
    /// The most rows of one step that get logits: a whole number of tiles or, if a binding does not hold more than one
    /// tile, only as many rows as the small-batch matmuls take. Each of `sequences` has a row if the binding allows.
    pub fn max_outputs(self, caps: Caps, sequences: usize) -> usize {
        let rows_in = |bytes: u64| self.rows_in(bytes);
        if rows_in(caps.binding_bytes) <= OUTPUT_TILE {
            return Bucket::MAX_SMALL as usize;
        }
        let samples = if self.speculates { verify_rows(sequences).max(sequences) } else { sequences };
        let wanted = rows_in(LOGIT_BYTES).max(samples.next_multiple_of(OUTPUT_TILE));
        wanted.min(rows_in(caps.binding_bytes)).min(MAX_ROWS) / OUTPUT_TILE * OUTPUT_TILE
    }

    /// The most rows of a verify step, which is a power of two. Each has two rows of the sampler's scores.
    pub fn max_verify_rows(self, caps: Caps, sequences: usize) -> usize {
        let bindable = (self.rows_in(caps.binding_bytes) / 2).min(self.max_outputs(caps, sequences));
        verify_rows(sequences).min(1 << bindable.max(MAX_VERIFY_ROWS).ilog2())
    }

    /// How many rows of logits or scores fit in so many bytes.
    fn rows_in(self, bytes: u64) -> usize {
        (bytes / (4 * u64::from(self.vocab_size.next_multiple_of(BLOCK)))) as usize
    }

    /// The sampler's rows for a cache of this size. With speculation, the scores are those of a verify step and of its
    /// draft tokens.
    pub(super) fn sampler_rows(self, cache: &CacheConfig, size: CacheSize) -> SamplerRows {
        let verified = if self.speculates { verify_rows(size.slots).min(cache.verify_rows) } else { 0 };
        let scores = size.slots.max(2 * verified);
        SamplerRows { scores, tables: size.table_rows }
    }
}

pub struct StepBuffers {
    pub(super) shape: StepBufferShape,
    /// The residual stream, `[rows, hidden size]`.
    pub residual: Tensor,
    /// The logits of the step's outputs, `[outputs, vocabulary]`.
    pub logits: Tensor,
    /// The logits of this rank's tokens, if the LM head is sharded.
    pub own_logits: Option<Tensor>,
    /// The logits of the draft's last step.
    pub draft_logits: Tensor,
    pub sampler: Sampler,
    pub(super) page_copies: CopyList,
    pub(super) ring_copies: CopyList,
}

impl StepBuffers {
    /// Makes the buffers for the limits of `cache`. The sampler's follow its current `size`.
    pub fn new(allocator: &Allocator, shape: StepBufferShape, cache: &CacheConfig, size: CacheSize) -> Result<Self> {
        let vocab_size = if shape.samples { shape.vocab_size } else { 0 };
        let draft_rows = if shape.has_drafter { Bucket::of(cache.verify_rows as u32).written_rows() } else { 0 };
        let own_logits = |tokens| Tensor::new(allocator, "a rank's logits", cache.outputs, tokens);
        Ok(Self {
            shape,
            residual: Tensor::new(allocator, "the residual stream", MAX_ROWS, shape.hidden_size)?,
            logits: Tensor::new(allocator, "logits", cache.outputs, vocab_size)?,
            own_logits: shape.head_shard_size.map(own_logits).transpose()?,
            draft_logits: Tensor::new(allocator, "the draft's logits", draft_rows, vocab_size)?,
            sampler: Sampler::with_rows(allocator, cache.sequences, shape.sampler_rows(cache, size), vocab_size)?,
            page_copies: CopyList::new(allocator)?,
            ring_copies: CopyList::new(allocator)?,
        })
    }
}
