//! Grouped-query attention over a paged cache.

use std::f64::consts::TAU;

use super::tiling::on_fragments;
use super::tuning::tune;
use super::{Bucket, Extent, PAGE_TOKENS, Precision, Recorder, RmsNorm, Tensor};
use crate::Result;
use crate::gpu::{Buffer, Cooperative, Dispatch, Variant};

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
    /// For each query head, and for each key head.
    pub norms: Option<[RmsNorm<'a>; 2]>,
    /// Radians a position, for each pair of channels that turns.
    pub frequencies: &'a [f64],
}

impl Recorder<'_> {
    /// Splits `[… | queries | keys | values]`, writes the keys and values to the cache, and returns the queries.
    pub fn place_heads(
        &mut self,
        fused: &Tensor,
        heads: Heads,
        encoding: HeadEncoding,
        cache: KvCache,
    ) -> Result<Tensor> {
        let queries = self.tensor("queries", heads.query * heads.size)?;
        let quads = (heads.query + 2 * heads.kv) * heads.size / 4;
        let variant = self
            .on_heads(Variant::new("place_heads"), heads, &queries)
            .switch("NORM", encoding.norms.is_some())
            .switch("ROTARY", !encoding.frequencies.is_empty())
            .float("EPSILON", encoding.norms.map_or(0.0, |[norm, _]| norm.epsilon))
            .int("ROTARY_PAIRS", encoding.frequencies.len() as u32)
            .int("FIRST_QUAD", fused.width / 4 - quads)
            .int("INPUT_QUADS", fused.quads());
        let dispatch = Self::per_item(variant, quads)
            .bind("input", &fused.buffer)
            .bind("query_gain", encoding.norms.map(|[norm, _]| norm.gain))
            .bind("key_gain", encoding.norms.map(|[_, norm]| norm.gain))
            .bind("frequencies", &self.frequency_table(encoding.frequencies)?)
            .bind("queries", &queries.buffer)
            .bind("keys", cache.keys)
            .bind("values", cache.values);
        self.push(dispatch);
        Ok(queries)
    }

    /// `softmax(q·k / sqrt(head size)) · v` over the positions that each row sees.
    pub fn attend(&mut self, queries: &Tensor, heads: Heads, cache: KvCache) -> Result<Tensor> {
        let output = self.tensor("attended", queries.width)?;
        let inputs = |dispatch: Dispatch<Extent>| {
            dispatch.bind("queries", &queries.buffer).bind("keys", cache.keys).bind("values", cache.values)
        };
        if let Some(dispatch) = self.attend_cooperative(queries, heads) {
            self.push(inputs(dispatch).bind("output", &output.buffer));
            return Ok(output);
        }
        let (group, quads) = (heads.query / heads.kv, heads.size / 4);
        // Eight queries of 256 channels, with their scores, just exceed the workgroup memory that every device has.
        let most_queries = if heads.size < 256 { 8 } else { 4 };
        let (tile_queries, splits) = match self.bucket {
            Bucket::Few(rows) => {
                let tiles = group.div_ceil(most_queries);
                (group.div_ceil(tiles), self.splits(rows * heads.kv * tiles))
            }
            Bucket::Many => (most_queries, 1),
        };
        let variant = |file| self.on_heads(Variant::new(file), heads, queries).int("SPLITS", splits);
        let combine = Self::per_item(variant("attend_combine"), queries.width / 4);
        let variant = variant("attend")
            .switch("SPLIT", splits > 1)
            .int("QUERIES", tile_queries)
            .int("KEY_TEAMS", 1 << (4 * PAGE_TOKENS as u32 / quads).min(PAGE_TOKENS as u32).ilog2());
        let grid = move |extent: &Extent| {
            let tiles = (extent.longest_span * group).div_ceil(tile_queries);
            [(tiles - 1) * splits + splits.min(extent.most_pages), heads.kv, extent.spans]
        };
        let attend = inputs(Dispatch::new(variant, grid));
        if splits == 1 {
            self.push(attend.bind("output", &output.buffer));
            return Ok(output);
        }
        let count = u64::from(self.bucket.capacity() * heads.query * splits);
        let shares = self.workspace.scratch("attention shares", count * u64::from(heads.size) * 4)?;
        let softmaxes = self.workspace.scratch("attention softmaxes", count * 8)?;
        for dispatch in [attend, combine] {
            self.push(dispatch.bind("shares", &shares).bind("softmaxes", &softmaxes).bind("output", &output.buffer));
        }
        Ok(output)
    }

    /// For prompts, if a head is whole fragments, and few enough of them for registers and workgroup memory.
    fn attend_cooperative(&self, queries: &Tensor, heads: Heads) -> Option<Dispatch<Extent>> {
        const TEAMS: u32 = 4;
        let cooperative = self.cooperative()?;
        let Cooperative { side, subgroup_threads, .. } = cooperative;
        if self.bucket != Bucket::Many || !heads.size.is_multiple_of(side) || heads.size > 128 {
            return None;
        }
        let variant = self
            .on_heads(on_fragments("attend_cooperative", cooperative), heads, queries)
            .int("THREADS", TEAMS * subgroup_threads.max(side));
        let tiles = move |extent: &Extent| (extent.longest_span * (heads.query / heads.kv)).div_ceil(TEAMS * side);
        Some(Dispatch::new(variant, move |extent: &Extent| [heads.kv, tiles(extent), extent.spans]))
    }

    /// Into how many parts to cut the context, so that there are workgroups enough to fill the device.
    fn splits(&self, workgroups: u32) -> u32 {
        let wanted = if self.caps.software { 8 } else { tune("ATTEND_GROUPS", 512) };
        (wanted / workgroups).clamp(1, 64)
    }

    pub(super) fn on_heads(&self, variant: Variant, heads: Heads, queries: &Tensor) -> Variant {
        variant
            .switch("EXACT", self.precision == Precision::Exact)
            .float("SCALE", std::f32::consts::LOG2_E / (heads.size as f32).sqrt())
            .int("WINDOW", heads.window.unwrap_or(u32::MAX))
            .int("HEADS", heads.query)
            .int("KV_HEADS", heads.kv)
            .int("HEAD_QUADS", heads.size / 4)
            .int("QUERY_QUADS", queries.quads())
    }

    /// The `Frequency` structs of `shaders/lib/rotation.wgsl`.
    pub(super) fn frequency_table(&mut self, frequencies: &[f64]) -> Result<Buffer> {
        let turns = frequencies.iter().map(|radians| (radians / TAU).fract() * 2f64.powi(32));
        self.workspace.table(turns.flat_map(|turn| [turn as u32, (turn.fract() as f32).to_bits()]).collect())
    }
}
