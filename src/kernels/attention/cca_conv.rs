//! The front half of compressed convolutional attention (CCA).

use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::util::tables::transposed;
use crate::kernels::{Bucket, Extent, Heads, KvCache, Recorder, Tensor};

pub const MAX_TAPS: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct ConvolvedHeads {
    /// The values' width is a multiple of 8, so that each half is whole quads.
    pub heads: Heads,
    /// Of the convolution within a channel, and of the one within a head.
    pub taps: [u32; 2],
}

impl ConvolvedHeads {
    /// The channels of all queries and keys.
    pub fn channels(self) -> u32 {
        (self.heads.query + self.heads.kv) * self.heads.size
    }

    pub fn state_values(self) -> u64 {
        u64::from((self.taps[0] + self.taps[1] - 2) * self.channels() + self.heads.kv * self.heads.size / 2)
    }
}

pub struct ConvolutionWeights {
    /// Of the fused projection. The kernel adds it, since it is also the first token's late value.
    pub projection_bias: Vec<f32>,
    /// `[channels, taps]` and `[channels, head size, taps]`
    pub weights: [Vec<f32>; 2],
    pub biases: [Vec<f32>; 2],
    /// `[KV heads]`
    pub temperatures: Vec<f32>,
}

impl ConvolutionWeights {
    pub fn table(self) -> Vec<f32> {
        let channels = self.biases[0].len();
        let weights = self.weights.map(|weights| transposed(&weights, weights.len() / channels));
        [self.projection_bias, self.biases.concat(), weights.concat(), self.temperatures].concat()
    }
}

/// One layer's buffers.
pub struct ConvolutionBuffers<'a> {
    pub table: &'a Buffer,
    /// `[slots, state_values]`
    pub state: &'a Buffer,
    pub cache: KvCache<'a>,
}

impl Recorder<'_> {
    /// From `[queries | keys | values now | values late]`: writes keys and values to the cache, and returns the queries.
    pub fn convolve_heads(
        &mut self,
        fused: &Tensor,
        shape: ConvolvedHeads,
        frequencies: &[f64],
        buffers: ConvolutionBuffers,
    ) -> Result<Tensor> {
        let ConvolvedHeads { heads, taps } = shape;
        let queries = self.tensor("queries", heads.query * heads.size)?;
        let quads = heads.size / 4;
        // The rows of a tile share each load of the weights, and take workgroup memory twice over.
        let tile = if self.bucket == Bucket::Many { (1024 / heads.size).min(8) } else { 1 };
        let slices = (1..=self.widest_workgroup() / quads).filter(|slices| quads.is_multiple_of(*slices)).max();
        let variant = self
            .on_heads(Variant::new("attention/cca_conv"), heads, &queries)
            .switch("ROTARY", !frequencies.is_empty())
            .int("ROTARY_PAIRS", frequencies.len() as u32)
            .int("INPUT_QUADS", fused.quads())
            .int("FIRST_TAPS", taps[0])
            .int("SECOND_TAPS", taps[1])
            .int("TILE", tile)
            .int("SLICES", slices.unwrap_or(1));
        let grid =
            move |extent: &Extent| [heads.query + heads.kv + 1, extent.longest_span.div_ceil(tile), extent.spans];
        let dispatch = Dispatch::new(variant, grid)
            .bind("input", &fused.buffer)
            .bind("table", buffers.table)
            .bind("state", buffers.state)
            .bind("frequencies", &self.frequency_table(frequencies)?)
            .bind("queries", &queries.buffer)
            .bind("keys", buffers.cache.keys)
            .bind("values", buffers.cache.values);
        self.push(dispatch);
        Ok(queries)
    }
}
