//! What sampling keeps on the GPU for each sequence, and how the host writes it.

use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::gpu::{Allocator, Buffer, Gpu};
use crate::kernels::{BLOCK, MAX_ROWS, MAX_SPANS, Tensor};

/// This bit of a token's count says that the token is in the prompt.
const IN_PROMPT: u32 = 1 << 31;
/// The sampler keeps so many of each sequence's latest tokens, as in `shaders/lib/step.wgsl`. They are more than one
/// verify step has of it.
const RECENT_TOKENS: usize = 32;

/// The most tokens whose log-probabilities can be reported at one position.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// Asks for the log-probability of one token. `shaders/sampling/logprobs.wgsl` has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LogprobRequest {
    /// The index of the logits among the step's outputs.
    pub output: u32,
    /// The token, or `TOKEN_PLACEHOLDER` for one that this step samples.
    pub token: u32,
    /// The index of that sample among the step's.
    pub sample: u32,
    /// How many of the most likely tokens to report as well.
    pub top_logprobs: u32,
}

/// Answers a [`LogprobRequest`]. `shaders/sampling/logprobs.wgsl` has the same struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LogprobResult {
    /// The log-probability of the token that was asked about.
    pub chosen: f32,
    /// The most likely tokens, in descending order.
    pub tokens: [u32; MAX_TOP_LOGPROBS],
    pub logprobs: [f32; MAX_TOP_LOGPROBS],
}

/// The rows of the sampler's large buffers, each of which is as long as the vocabulary.
#[derive(Clone, Copy, Debug)]
pub struct SamplerRows {
    /// There is one for each sample of a step, and one for each draft token.
    pub scores: usize,
    /// There is one for each running sequence with penalties or a logit bias.
    pub tables: usize,
}

impl SamplerRows {
    /// Returns the bytes of the token counts, the logit biases, the masks and the scores. They are multiplied as u64,
    /// because they can pass a 32-bit usize before a binding refuses them.
    fn bytes(self, stride: usize) -> [u64; 4] {
        let [scores, tables, stride] = [self.scores, self.tables, stride].map(|count| count as u64);
        [tables * 4 * stride, tables * 4 * stride, scores * stride / 8, scores * 4 * stride]
    }
}

/// The buffers of the sampling kernels. `stride` is the vocabulary, rounded up to a whole block.
pub struct Sampler {
    /// `[sequences, RECENT_TOKENS]`: the tokens that were sampled or drafted for each sequence's latest positions. The
    /// next step reads its input from here, so it need not wait for the host.
    pub recent_tokens: Buffer,
    /// `[samples]`: the tokens that the last step sampled.
    pub sampled_tokens: Buffer,
    /// This has a result for each logprob request of the last step.
    pub logprob_results: Buffer,
    pub(super) logprob_requests: Buffer,
    /// `[table rows, stride]`: for the penalties, how often each token is in the completion, and [`IN_PROMPT`].
    pub(in crate::kernels) token_counts: Buffer,
    /// `[table rows, stride]`: what is added to the logits.
    pub(super) logit_biases: Buffer,
    /// `[score rows, stride]` bits: the tokens that a grammar allows.
    pub(super) token_masks: Buffer,
    /// `[score rows, stride]`: the logits after penalties, biases, masks and the temperature.
    pub(in crate::kernels) scores: Buffer,
    /// `[score rows]`: what turns those scores into the distribution that top-k, top-p and min-p leave.
    pub(in crate::kernels) truncations: Buffer,
    stride: usize,
}

impl Sampler {
    /// Makes a sampler with a table row for each of its `sequences`.
    #[cfg(test)]
    pub fn new(allocator: impl Into<Allocator>, sequences: usize, score_rows: usize, vocab_size: u32) -> Result<Self> {
        Self::with_rows(allocator, sequences, SamplerRows { scores: score_rows, tables: sequences }, vocab_size)
    }

    /// Makes a sampler for up to so many `sequences`, whose large buffers can be [resized](Self::sized_for) later.
    pub fn with_rows(
        allocator: impl Into<Allocator>,
        sequences: usize,
        rows: SamplerRows,
        vocab_size: u32,
    ) -> Result<Self> {
        let allocator = allocator.into();
        let stride = vocab_size.next_multiple_of(BLOCK) as usize;
        let [count_bytes, bias_bytes, mask_bytes, score_bytes] = rows.bytes(stride);
        let buffer = |label, rows: usize, row_bytes: usize| allocator.buffer(label, (rows * row_bytes) as u64);
        Ok(Self {
            recent_tokens: buffer("recent tokens", sequences, 4 * RECENT_TOKENS)?,
            sampled_tokens: buffer("sampled tokens", MAX_SPANS, 4)?,
            logprob_results: buffer("log-probabilities", MAX_ROWS, size_of::<LogprobResult>())?,
            logprob_requests: buffer("logprob requests", MAX_ROWS, size_of::<LogprobRequest>())?,
            token_counts: allocator.buffer("the token counts of all sequences", count_bytes)?,
            logit_biases: allocator.buffer("the logit biases of all sequences", bias_bytes)?,
            token_masks: allocator.buffer("the masks of all sequences", mask_bytes)?,
            scores: allocator.buffer("the scores of all sequences", score_bytes)?,
            truncations: buffer("truncated distributions", 2 * MAX_SPANS, 12)?,
            stride,
        })
    }

    /// Lists the large buffers, each with the bytes that it needs for so many rows.
    pub fn sized_for(&mut self, rows: SamplerRows) -> impl Iterator<Item = (&mut Buffer, u64)> {
        let buffers = [&mut self.token_counts, &mut self.logit_biases, &mut self.token_masks, &mut self.scores];
        buffers.into_iter().zip(rows.bytes(self.stride))
    }

    /// Tells the penalties which tokens the sequence with this table row has so far. The GPU counts later samples itself.
    pub fn init_penalties(&self, gpu: &Gpu, table_row: u32, prompt: &[u32], completion: &[u32]) {
        let mut counts = vec![0; self.stride];
        for token in prompt {
            // A prompt of embeddings has no real token ids.
            if let Some(count) = counts.get_mut(*token as usize) {
                *count = IN_PROMPT;
            }
        }
        for token in completion {
            counts[*token as usize] += 1;
        }
        write_row(gpu, &self.token_counts, table_row, &counts);
    }

    /// Sets the logit bias for those of a sequence's samples that are flagged `BIASED`.
    pub fn set_logit_bias(&self, gpu: &Gpu, table_row: u32, logit_bias: &[(u32, f32)]) {
        if logit_bias.is_empty() {
            return;
        }
        let mut biases = vec![0.0; self.stride];
        for (token, bias) in logit_bias {
            biases[*token as usize] += bias;
        }
        write_row(gpu, &self.logit_biases, table_row, &biases);
    }

    /// Supplies the token, or the draft token, that a sequence has at a position.
    pub fn set_token(&self, gpu: &Gpu, sequence_slot: u32, position: usize, token: u32) {
        gpu.write(&self.recent_tokens, 4 * Self::recent_index(sequence_slot, position) as u64, &[token]);
    }

    /// Returns where the recent tokens have that of a position.
    pub fn recent_index(sequence_slot: u32, position: usize) -> usize {
        sequence_slot as usize * RECENT_TOKENS + position % RECENT_TOKENS
    }

    /// Sets the bits of the tokens that one of the step's samples may take, if it is flagged `MASKED`.
    pub fn set_mask(&self, gpu: &Gpu, sample: u32, mut allowed: Vec<u32>) {
        allowed.resize(self.stride / 32, 0);
        write_row(gpu, &self.token_masks, sample, &allowed);
    }

    /// Uploads the requests that the next `logprobs` answers.
    pub fn request_logprobs(&self, gpu: &Gpu, requests: &[LogprobRequest]) {
        if !requests.is_empty() {
            gpu.write(&self.logprob_requests, 0, requests);
        }
    }

    /// Asserts that the sampler's rows are as long as those of `logits`.
    #[track_caller]
    pub(super) fn assert_fits(&self, logits: &Tensor) {
        assert_eq!(logits.stride() as usize, self.stride, "the sampler was made for another vocabulary");
        assert_eq!(logits.rows_per_token, 1, "a token has one row of logits");
    }
}

fn write_row<T: Pod>(gpu: &Gpu, buffer: &Buffer, index: u32, row: &[T]) {
    gpu.write(buffer, u64::from(index) * size_of_val(row) as u64, row);
}
