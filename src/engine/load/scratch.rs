//! Measures the scratch memory of a model's plans.

use std::ops::Range;

use super::spec::ModelSpec;
use crate::Result;
use crate::engine::options::EngineOptions;
use crate::gpu::Caps;
use crate::kernels::{BLOCK, Bucket, MAX_ROUND_ROWS, MAX_ROWS, Sampler, Step};
use crate::weights::Layout;

/// The logits of one step take at most this, unless a single tile of rows takes more.
const LOGIT_BYTES: u64 = 64 << 20;
/// The matmuls work on tiles of up to so many rows, which must all exist.
const OUTPUT_TILE: usize = 128;

/// What decides the size of the logits, the sampler's buffers and the step's own data.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepBufferShape {
    vocab_size: u32,
    has_head: bool,
    has_draft_logits: bool,
    speculates: bool,
}

impl StepBufferShape {
    pub fn new(spec: &ModelSpec, layers: &Range<usize>, options: &EngineOptions) -> Self {
        Self {
            vocab_size: spec.model.ends.vocabulary,
            has_head: spec.has_head(layers),
            has_draft_logits: spec.draft.is_some(),
            speculates: options.draft.is_some(),
        }
    }

    pub fn has_head(self) -> bool {
        self.has_head
    }

    /// The most rows of one step that get logits: a whole number of tiles or, if a binding does not hold more than one
    /// tile, only as many rows as the small-batch matmuls take.
    pub fn max_outputs(self, caps: Caps) -> usize {
        let row_bytes = 4 * u64::from(self.vocab_size.next_multiple_of(BLOCK));
        let rows_in = |bytes: u64| (bytes / row_bytes) as usize;
        if rows_in(caps.binding_bytes) <= OUTPUT_TILE {
            return Bucket::MOST_FEW as usize;
        }
        (rows_in(LOGIT_BYTES.min(caps.binding_bytes)) / OUTPUT_TILE * OUTPUT_TILE).clamp(OUTPUT_TILE, MAX_ROWS)
    }

    pub fn bytes(self, caps: Caps, sequences: usize) -> u64 {
        let draft_rows = if self.has_draft_logits { 2 * MAX_ROUND_ROWS } else { 0 };
        let rows = self.max_outputs(caps) + draft_rows + Sampler::slots(sequences, self.speculates) - sequences;
        let sampling = (4 * rows as u64 + Sampler::TOKEN_BYTES * sequences as u64) * u64::from(self.vocab_size);
        Step::bytes(0) + if self.has_head { sampling } else { 0 }
    }
}

pub(super) fn activation_bytes(
    spec: &ModelSpec,
    _: &Layout,
    layers: &Range<usize>,
    options: &EngineOptions,
    _: Caps,
    _: u64,
) -> Result<u64> {
    let vocabulary = spec.model.ends.vocabulary;
    let mut bytes = spec.blueprint.scratch_bytes(vocabulary, options.precision, layers);
    if let Some(draft) = spec.draft_beside(layers) {
        bytes += draft.blueprint.scratch_bytes(vocabulary, options.precision, &(0..usize::MAX));
    }
    // LoRA adapters need a second tensor for some matmuls, and a rollback keeps less than one more recurrent state.
    let rollback = if options.draft.is_some() { spec.state(layers).bytes_per_slot() } else { 0 };
    Ok((bytes << usize::from(!options.adapters.is_empty())) + rollback)
}
