//! The heads of grouped-query attention, on their way to the paged cache.

use std::f64::consts::TAU;

use crate::Result;
use crate::gpu::{Buffer, Variant};
use crate::kernels::{Precision, Recorder, RmsNorm, Tensor};

/// The most channels in a head: a thread for each quad.
pub const MAX_HEAD_SIZE: u32 = 512;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: u32,
    /// Divides `query`.
    pub kv: u32,
    /// A multiple of 4, up to [`MAX_HEAD_SIZE`].
    pub size: u32,
    /// How many positions a query sees, its own included.
    pub window: Option<u32>,
}

/// One layer's pools. Each is `[pages, KV heads, PAGE_TOKENS, head size]`, in f32 if exact and else in f16.
#[derive(Clone, Copy)]
pub struct KvCache<'a> {
    pub keys: &'a Buffer,
    pub values: &'a Buffer,
}

/// What is done to queries and keys before they meet.
#[derive(Clone, Copy, Default)]
pub struct HeadEncoding<'a> {
    /// Its gain is that of each query head, and then that of each key head.
    pub norm: Option<RmsNorm<'a>>,
    /// Radians a position, for each pair of channels that turns.
    pub frequencies: &'a [f64],
    /// RoPE multiplies the rotated channels by this, which is YaRN's `attention_factor`. `None` stands for 1.
    pub attention_factor: Option<f32>,
}

impl Recorder<'_> {
    /// Splits `[… | queries | keys | values]`, writes the keys and values to the cache, and returns the queries.
    /// The values may be apart instead.
    pub fn place_heads(
        &mut self,
        fused: &Tensor,
        values_apart: Option<&Tensor>,
        heads: Heads,
        encoding: HeadEncoding,
        cache: KvCache,
    ) -> Result<Tensor> {
        let queries = self.tensor("queries", heads.query * heads.size)?;
        let (quads, value_quads) = ((heads.query + 2 * heads.kv) * heads.size / 4, heads.kv * heads.size / 4);
        let values = values_apart.unwrap_or(fused);
        let variant = self
            .on_heads(Variant::new("attention/rope_and_cache"), heads, &queries)
            .switch("NORM", encoding.norm.is_some())
            .switch("ROTARY", !encoding.frequencies.is_empty())
            .float("EPSILON", encoding.norm.map_or(0.0, |norm| norm.epsilon))
            .float("AMPLITUDE", encoding.attention_factor.unwrap_or(1.0))
            .int("ROTARY_PAIRS", encoding.frequencies.len() as u32)
            .int("FIRST_QUAD", (fused.width + values_apart.map_or(0, |values| values.width)) / 4 - quads)
            .int("FIRST_VALUE_QUAD", values.width / 4 - value_quads)
            .int("VALUE_INPUT_QUADS", values.quads())
            .int("INPUT_QUADS", fused.quads());
        let dispatch = Self::per_item(variant, quads)
            .bind("input", &fused.buffer)
            .bind("value_input", &values.buffer)
            .bind("gains", encoding.norm.map(|norm| norm.gain))
            .bind("frequencies", &self.frequency_table(encoding.frequencies)?)
            .bind("queries", &queries.buffer)
            .bind("keys", cache.keys)
            .bind("values", cache.values);
        self.push(dispatch);
        Ok(queries)
    }

    pub(in crate::kernels) fn on_heads(&self, variant: Variant, heads: Heads, queries: &Tensor) -> Variant {
        variant
            .switch("EXACT", self.precision == Precision::Exact)
            .int("WINDOW", heads.window.unwrap_or(u32::MAX))
            .int("HEADS", heads.query)
            .int("KV_HEADS", heads.kv)
            .int("HEAD_QUADS", heads.size / 4)
            .int("QUERY_QUADS", queries.row_quads())
    }

    /// The `Frequency` structs of `shaders/lib/rope.wgsl`.
    pub(in crate::kernels) fn frequency_table(&mut self, frequencies: &[f64]) -> Result<Buffer> {
        let turns = frequencies.iter().map(|radians| (radians / TAU).fract() * 2f64.powi(32));
        self.workspace.table(turns.flat_map(|turn| [turn as u32, (turn.fract() as f32).to_bits()]).collect())
    }
}
