//! Sampling and log-probabilities, and what they keep of each sequence.

use bytemuck::{Pod, Zeroable};

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Gpu, Variant};
use crate::kernels::{BLOCK, Extent, MAX_ROUND_ROWS, MAX_ROWS, MAX_SPANS, Recorder, Tensor};

const IN_PROMPT: u32 = 1 << 31;
/// As in `shaders/lib/step.wgsl`; more than the tokens of a round.
const RECENT_TOKENS: usize = 32;

/// The most of the likeliest tokens that can be reported at a position.
pub const MAX_ALTERNATIVES: usize = 20;

/// Asks how likely a token is. `shaders/sampling/logprobs.wgsl` has the same struct, and the next.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Inquiry {
    /// Its index in the step's outputs.
    pub output: u32,
    /// `TOKEN_FED` stands for the one that the step's `draw` gave.
    pub token: u32,
    pub draw: u32,
    pub alternatives: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Answer {
    pub chosen: f32,
    /// The likeliest first.
    pub tokens: [u32; MAX_ALTERNATIVES],
    pub logprobs: [f32; MAX_ALTERNATIVES],
}

pub struct Sampler {
    /// `[seats, RECENT_TOKENS]`: what was drawn or proposed for each sequence's latest positions.
    pub recent: Buffer,
    /// `[draws]`: the tokens of the last step.
    pub drawn: Buffer,
    /// One for each inquiry of the last step.
    pub answers: Buffer,
    inquiries: Buffer,
    /// `[seats, stride]`: for penalties, how often each token is in the reply, and whether it is [`IN_PROMPT`].
    pub(in crate::kernels) seen: Buffer,
    /// `[seats, stride]`: what is added to the logits.
    biases: Buffer,
    /// `[draws, stride]` bits: the tokens that a grammar allows.
    masks: Buffer,
    /// `[slots, stride]`: the logits after all of that, and the temperature.
    pub(in crate::kernels) scores: Buffer,
    /// `[slots]`: what turns those scores into probabilities.
    pub(in crate::kernels) laws: Buffer,
    stride: usize,
}

impl Sampler {
    /// What each seat takes for each token of the vocabulary, rounded up.
    pub const TOKEN_BYTES: u64 = 13;

    /// The scores that are kept at a time: of one draw for each seat, or of a round and its proposals.
    pub fn slots(seats: usize, with_rounds: bool) -> usize {
        if with_rounds { seats.max(2 * MAX_ROUND_ROWS) } else { seats }
    }

    pub fn new(gpu: &Gpu, seats: usize, slots: usize, vocabulary: u32) -> Result<Self> {
        let stride = vocabulary.next_multiple_of(BLOCK) as usize;
        let buffer = |label, bytes: usize| gpu.buffer(label, bytes as u64);
        Ok(Self {
            recent: buffer("recent tokens", 4 * seats * RECENT_TOKENS)?,
            drawn: buffer("drawn tokens", 4 * slots)?,
            answers: buffer("log-probabilities", MAX_ROWS * size_of::<Answer>())?,
            inquiries: buffer("inquiries", MAX_ROWS * size_of::<Inquiry>())?,
            seen: buffer("the token counts of all sequences", 4 * seats * stride)?,
            biases: buffer("the logit biases of all sequences", 4 * seats * stride)?,
            masks: buffer("the masks of all sequences", slots * stride / 8)?,
            scores: buffer("the scores of all sequences", 4 * slots * stride)?,
            laws: buffer("the laws of all draws", 12 * slots)?,
            stride,
        })
    }

    /// Tells the penalties what a sequence has so far. Later draws count themselves.
    pub fn remember(&self, gpu: &Gpu, seat: u32, prompt: &[u32], reply: &[u32]) {
        let mut seen = vec![0; self.stride];
        for token in prompt.iter().filter(|token| (**token as usize) < self.stride) {
            seen[*token as usize] = IN_PROMPT;
        }
        for token in reply {
            seen[*token as usize] += 1;
        }
        write_row(gpu, &self.seen, seat, &seen);
    }

    /// For the seat's draws that are `BIASED`.
    pub fn bias(&self, gpu: &Gpu, seat: u32, logit_bias: &[(u32, f32)]) {
        if !logit_bias.is_empty() {
            let mut biases = vec![0.0; self.stride];
            logit_bias.iter().for_each(|(token, bias)| biases[*token as usize] += bias);
            write_row(gpu, &self.biases, seat, &biases);
        }
    }

    /// Says which token a sequence has, or is proposed to have, at a position.
    pub fn tell(&self, gpu: &Gpu, seat: u32, position: usize, token: u32) {
        gpu.write(&self.recent, 4 * Self::recent_index(seat, position) as u64, &[token]);
    }

    pub fn recent_index(seat: u32, position: usize) -> usize {
        seat as usize * RECENT_TOKENS + position % RECENT_TOKENS
    }

    /// For one of the step's draws that is `MASKED`.
    pub fn mask(&self, gpu: &Gpu, draw: u32, mut allowed: Vec<u32>) {
        allowed.resize(self.stride / 32, 0);
        write_row(gpu, &self.masks, draw, &allowed);
    }

    pub fn inquire(&self, gpu: &Gpu, inquiries: &[Inquiry]) {
        if !inquiries.is_empty() {
            gpu.write(&self.inquiries, 0, inquiries);
        }
    }
}

fn write_row<T: Pod>(gpu: &Gpu, buffer: &Buffer, index: u32, row: &[T]) {
    gpu.write(buffer, u64::from(index) * size_of_val(row) as u64, row);
}

impl Recorder<'_> {
    /// Makes the step's draws, which count as the extent's rows.
    pub fn sample(&mut self, logits: &Tensor, sampler: &Sampler) -> Result<()> {
        let [(scan, threads), (pick, _)] =
            ["sampling/process_logits", "sampling/sample_token"].map(|file| self.on_logits(file, logits));
        let chunk_count = logits.quads().div_ceil(threads);
        let chunks = self.workspace.scratch("sampling chunks", 16 * u64::from(chunk_count) * MAX_SPANS as u64)?;
        let scan = Dispatch::new(scan, move |extent: &Extent| [chunk_count, extent.rows, 1])
            .bind("logits", &logits.buffer)
            .bind("biases", &sampler.biases)
            .bind("masks", &sampler.masks);
        let pick = Self::per_row(pick).bind("drawn", &sampler.drawn).bind("laws", &sampler.laws);
        for dispatch in [scan, pick] {
            let dispatch = dispatch.bind("all_scores", &sampler.scores).bind("chunks", &chunks);
            self.push(dispatch.bind("seen", &sampler.seen).bind("recent", &sampler.recent));
        }
        Ok(())
    }

    /// Answers the inquiries, which count as the extent's rows.
    pub fn logprobs(&mut self, logits: &Tensor, sampler: &Sampler) {
        let (variant, _) = self.on_logits("sampling/logprobs", logits);
        let dispatch = Self::per_row(variant.int("MAX_ALTERNATIVES", MAX_ALTERNATIVES as u32))
            .bind("logits", &logits.buffer)
            .bind("inquiries", &sampler.inquiries)
            .bind("drawn", &sampler.drawn)
            .bind("answers", &sampler.answers);
        self.push(dispatch);
    }

    pub(in crate::kernels) fn on_logits(&self, file: &'static str, logits: &Tensor) -> (Variant, u32) {
        let (variant, threads) = self.reducing(file, 256);
        (variant.int("QUADS", logits.quads()).int("VOCABULARY", logits.width), threads)
    }
}
