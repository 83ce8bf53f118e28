//! Sampling, and what it remembers of each sequence.

use super::{BLOCK, Extent, MAX_SPANS, Recorder, Tensor};
use crate::Result;
use crate::gpu::{Buffer, Dispatch, Gpu};

const IN_PROMPT: u32 = 1 << 31;

pub struct Sampler {
    /// `[seats]`: the token that each sequence drew last.
    pub last_tokens: Buffer,
    /// `[draws]`: the tokens of the last step.
    pub drawn: Buffer,
    /// `[seats, stride]`: for penalties, how often each token is in the reply, and whether it is [`IN_PROMPT`].
    seen: Buffer,
    stride: usize,
}

impl Sampler {
    pub fn new(gpu: &Gpu, seats: usize, vocabulary: u32) -> Result<Self> {
        let stride = vocabulary.next_multiple_of(BLOCK) as usize;
        Ok(Self {
            last_tokens: gpu.buffer("last tokens", 4 * seats as u64)?,
            drawn: gpu.buffer("drawn tokens", 4 * seats as u64)?,
            seen: gpu.buffer("the token counts of all sequences", (4 * seats * stride) as u64)?,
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
        gpu.write(&self.seen, u64::from(seat) * 4 * self.stride as u64, &seen);
    }
}

impl Recorder<'_> {
    /// Makes the step's draws, which count as the extent's rows. This overwrites their logits.
    pub fn sample(&mut self, logits: &Tensor, sampler: &Sampler) -> Result<()> {
        let [(scan, threads), (pick, _)] = ["sample_scan", "sample_pick"].map(|file| self.reducing(file, 256));
        let chunk_count = logits.quads().div_ceil(threads);
        let chunks = self.workspace.scratch("sampling chunks", 16 * u64::from(chunk_count) * MAX_SPANS as u64)?;
        let [scan, pick] = [scan, pick].map(|it| it.int("QUADS", logits.quads()).int("VOCABULARY", logits.width));
        let scan = Dispatch::new(scan, move |extent: &Extent| [chunk_count, extent.rows, 1]);
        let pick = Self::per_row(pick).bind("last_tokens", &sampler.last_tokens).bind("drawn", &sampler.drawn);
        for dispatch in [scan, pick] {
            self.push(dispatch.bind("logits", &logits.buffer).bind("seen", &sampler.seen).bind("chunks", &chunks));
        }
        Ok(())
    }
}
