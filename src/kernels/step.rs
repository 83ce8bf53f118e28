//! What changes from one step to the next, as the kernels read it. `shaders/lib/step.wgsl` has the same structs.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::Bucket;

/// A step has a row for each token that it computes, and at most so many.
pub const MAX_ROWS: usize = 512;
/// A step has a span for each of its sequences, and at most so many.
pub const MAX_SPANS: usize = 256;
/// A span that verifies draft tokens has at most so many rows. Later draft tokens would hardly ever be accepted.
pub const MAX_VERIFY_ROWS: usize = 16;
/// A span of up to so many rows is a decode span. Longer ones are prefill spans, except in a step of a small bucket.
const MAX_DECODE_SPAN_ROWS: u32 = 4;
/// One page (block) of the KV cache holds so many positions.
pub const PAGE_TOKENS: usize = 32;

/// Returns the pages of the ring buffer in which a sequence keeps a sliding-window layer. They hold the positions that
/// the longest step sees, wherever in a page those start.
pub const fn ring_pages(window: u32) -> u32 {
    (window - 1).saturating_add(MAX_ROWS as u32).div_ceil(PAGE_TOKENS as u32) + 1
}

/// This id stands for the token that the GPU sampled or drafted for a position, which the host may not have seen yet.
pub const TOKEN_PLACEHOLDER: u32 = u32::MAX;
/// In a row, this id says that the host has written the embedding. In a sample, it says that no logit was finite.
pub const TOKEN_NONE: u32 = u32::MAX - 1;

/// One position of one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// The index of the row's span in [`Step::spans`].
    pub span: u32,
    /// The index among the GPU's block tables at which the sequence's starts.
    pub block_table: u32,
}

/// The consecutive rows of one sequence.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
pub struct Span {
    pub first_row: u32,
    pub rows: u32,
    /// The position of the span's first row.
    pub position: u32,
    /// The index among the GPU's block tables at which the sequence's starts.
    pub block_table: u32,
    /// The sequence slot, which indexes all that the GPU keeps for each sequence.
    pub sequence_slot: u32,
    /// The slot of recurrent state to start from. At position 0 it holds nothing, and must not be read.
    pub state_in: u32,
    /// The slot to leave the recurrent state in. It is never one that the step reads.
    pub state_out: u32,
    /// The sequence's LoRA, counted from 1, or 0 for none.
    pub adapter: u32,
    /// The last position that the span's rows see where attention is not causal, as in encoders and some drafts.
    pub non_causal_limit: u32,
}

/// An entry of the list that has a step's decode spans first, and then its prefill spans.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SortedSpan {
    /// The index in [`Step::spans`].
    span: u32,
    /// The number of rows of the spans before it in this list.
    first_sorted_row: u32,
}

/// Asks for one token to be sampled. The settings are those of `Sampling`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SampleParams {
    /// The index of the logits in [`Step::outputs`].
    pub output: u32,
    /// The sampler's row for the scores. It is the sample's own index, or twice that in a verify step, where a draft
    /// token's row follows that of the sample that verifies it.
    pub score_row: u32,
    pub sequence_slot: u32,
    /// The sequence's row in the sampler's tables of token counts and logit biases, if it has penalties or a bias.
    pub table_row: u32,
    /// The position of the sampled token.
    pub position: u32,
    /// So many positions just before this one have draft tokens, which the penalties have not counted yet.
    pub drafts_before: u32,
    pub seed: [u32; 2],
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub flags: u32,
}

impl SampleParams {
    /// The sequence has a logit bias.
    pub const BIASED: u32 = 1;
    /// The sample has a mask of the tokens that it may take.
    pub const MASKED: u32 = 2;
    /// The sample is a draft token.
    pub const PROPOSES: u32 = 4;
    /// The sample counts only if all draft tokens before it are accepted.
    pub const VERIFIES: u32 = 8;
    /// The sample makes or verifies a random draft token, so rejection sampling needs its probabilities.
    pub const WEIGHED: u32 = 16;
}

/// A ragged batch. What only sampling reads of it is not serialised for the other devices of a split model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub rows: Vec<Row>,
    pub spans: Vec<Span>,
    /// The rows that need logits.
    pub outputs: Vec<u32>,
    #[serde(skip)]
    pub samples: Vec<SampleParams>,
    /// No sliding-window ring has more pages than this, which is the number of pages of the context.
    pub longest_ring: u32,
    /// Entries for the start of the GPU's block tables, where each sequence lists its sequence slot, which only sliding
    /// windows need, and then its pages in the order of its positions. The tables outlast the step, so the engine leaves
    /// this empty and [writes what has changed](super::Workspace::write_block_table).
    pub block_tables: Vec<u32>,
}

/// The dimensions that change from step to step, and that the grids of a plan follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DynamicDims {
    pub rows: u32,
    pub spans: u32,
    /// The rows that belong to decode spans. The others belong to prefill spans.
    pub decode_rows: u32,
    pub decode_spans: u32,
    /// The pages of the longest sequence.
    pub max_pages: u32,
}

impl DynamicDims {
    /// Returns the dimensions for a plan that knows nothing of sequences.
    pub fn of_rows(rows: usize) -> Self {
        Self { rows: rows as u32, ..Self::default() }
    }

    /// Returns the dimensions of the steps of so many rows that have the largest grids: one that only decodes, and one
    /// that only prefills.
    pub fn extremes(rows: u32, max_pages: u32) -> [Self; 2] {
        let spans = rows.min(MAX_SPANS as u32);
        let prefill = Self { rows, spans, decode_rows: 0, decode_spans: 0, max_pages };
        [Self { decode_rows: rows, decode_spans: spans, ..prefill }, prefill]
    }

    pub fn prefill_rows(&self) -> u32 {
        self.rows - self.decode_rows
    }

    pub fn prefill_spans(&self) -> u32 {
        self.spans - self.decode_spans
    }
}

impl Step {
    /// Adds a sequence's rows, one for each token from `position` on. Its other settings are the caller's to fill in.
    pub fn add_span(
        &mut self,
        sequence_slot: u32,
        block_table: u32,
        position: usize,
        tokens: impl Iterator<Item = u32>,
    ) -> &mut Span {
        let (first_row, span) = (self.rows.len() as u32, self.spans.len() as u32);
        let position = position as u32;
        self.rows.extend(tokens.zip(position..).map(|(token, position)| Row { token, position, span, block_table }));
        let rows = self.rows.len() as u32 - first_row;
        self.spans.push_mut(Span { first_row, rows, position, block_table, sequence_slot, ..Span::zeroed() })
    }

    /// Returns the size of a step with block tables of so many entries in all.
    pub fn bytes(table_entries: usize) -> u64 {
        (size_of_val(&Self::default().words()[..]) + 4 * table_entries) as u64
    }

    /// Whether any sequence has a LoRA.
    pub fn has_lora(&self) -> bool {
        self.spans.iter().any(|span| span.adapter > 0)
    }

    pub fn extent(&self) -> DynamicDims {
        let decoding = self.spans.iter().filter(|span| self.is_decode_span(span));
        let longest = self.spans.iter().map(|span| span.position + span.rows).max().unwrap_or(0);
        DynamicDims {
            rows: self.rows.len() as u32,
            spans: self.spans.len() as u32,
            decode_rows: decoding.clone().map(|span| span.rows).sum(),
            decode_spans: decoding.count() as u32,
            max_pages: longest.div_ceil(PAGE_TOKENS as u32),
        }
    }

    /// Whether attention and recurrences take a span row by row, and not in tiles.
    fn is_decode_span(&self, span: &Span) -> bool {
        span.rows <= MAX_DECODE_SPAN_ROWS || Bucket::of(self.rows.len() as u32).is_small()
    }

    /// Lists the rows and the spans, with those that decode first.
    fn decodes_first(&self) -> (Vec<u32>, Vec<SortedSpan>) {
        let (decodes, prefills): (Vec<_>, Vec<_>) =
            self.spans.iter().zip(0..).partition(|(span, _)| self.is_decode_span(span));
        let (mut rows, mut spans) = (Vec::new(), Vec::new());
        for (span, index) in decodes.into_iter().chain(prefills) {
            spans.push(SortedSpan { span: index, first_sorted_row: rows.len() as u32 });
            rows.extend(span.first_row..span.first_row + span.rows);
        }
        (rows, spans)
    }

    /// Lays the step out as the shaders read it. Every list but the last has a fixed place, so that a kernel finds its
    /// entry with one load.
    pub fn words(&self) -> Vec<u32> {
        fn append<T: Pod>(words: &mut Vec<u32>, items: &[T], capacity: usize) {
            words.extend_from_slice(bytemuck::cast_slice(items));
            words.resize(words.len() + (capacity - items.len()) * size_of::<T>() / 4, 0);
        }
        let mut words = Vec::new();
        append(&mut words, &self.rows, MAX_ROWS);
        append(&mut words, &self.spans, MAX_SPANS);
        append(&mut words, &self.outputs, MAX_ROWS);
        append(&mut words, &self.samples, MAX_SPANS);
        let ((sorted_rows, sorted_spans), dims) = (self.decodes_first(), self.extent());
        append(&mut words, &sorted_rows, MAX_ROWS);
        append(&mut words, &sorted_spans, MAX_SPANS);
        words.extend([dims.spans, dims.decode_spans, dims.decode_rows]);
        words.extend([self.rows.len() as u32, self.outputs.len() as u32, self.longest_ring]);
        words.extend_from_slice(&self.block_tables);
        words
    }
}
