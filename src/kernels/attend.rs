//! Attention over the paged cache: the choice of kernel, and how the work is cut.

use super::index::Selection;
use super::tiling::on_fragments;
use super::{Bucket, Extent, Heads, KvCache, PAGE_TOKENS, Recorder, Tensor};
use crate::Result;
use crate::gpu::{Cooperative, Dispatch, Variant};

/// What one subgroup's registers hold of a query and of its sum of values.
const TEAM_CHANNELS: u32 = 144;

/// Attention in its most general form.
pub(super) struct Attending<'a> {
    /// `heads.size` is that of queries and keys.
    pub heads: Heads,
    pub cache: KvCache<'a>,
    /// If the keys' first channels are the values: how many.
    pub values_in_keys: Option<u32>,
    pub scale: f32,
    pub selection: Option<&'a Selection>,
    pub queries: &'a Tensor,
    pub output: &'a Tensor,
}

impl Attending<'_> {
    fn group(&self) -> u32 {
        self.heads.query / self.heads.kv
    }

    fn value_size(&self) -> u32 {
        self.values_in_keys.unwrap_or(self.heads.size)
    }
}

impl Recorder<'_> {
    /// `softmax(q·k / sqrt(head size)) · v` over the positions that each row sees.
    pub fn attend(&mut self, queries: &Tensor, heads: Heads, cache: KvCache) -> Result<Tensor> {
        let output = self.tensor("attended", queries.width)?;
        let scale = (heads.size as f32).powf(-0.5);
        self.attend_to(&Attending {
            heads,
            cache,
            values_in_keys: None,
            scale,
            selection: None,
            queries,
            output: &output,
        })?;
        Ok(output)
    }

    pub(super) fn attend_to(&mut self, job: &Attending) -> Result<()> {
        let (heads, output) = (job.heads, job.output);
        let (kernel, tile) = self.on_matrices(job).unwrap_or_else(|| self.on_floats(job));
        // A workgroup keeps to one row if rows have keys of their own, or are too few to be worth sharing any.
        let rows_apart = job.selection.is_some() || self.bucket != Bucket::Many;
        let row_queries = if rows_apart { job.group().next_multiple_of(tile) } else { job.group() };
        let splits = match self.bucket {
            Bucket::Few(rows) => self.splits(rows * heads.kv * row_queries / tile),
            Bucket::Many => 1,
        };
        let [kernel, combine] = [kernel, Variant::new("attend_combine")].map(|variant| {
            self.on_heads(variant, heads, job.queries)
                .switch("HORIZON", self.to_horizon)
                .switch("SELECTED", job.selection.is_some())
                .float("SCALE", std::f32::consts::LOG2_E * job.scale)
                .int("TOP_K", job.selection.map_or(0, |selection| selection.top_k))
                .int("SPLITS", splits)
                .int("ROW_QUERIES", row_queries)
                .int("VALUE_QUADS", job.value_size() / 4)
                .int("OUTPUT_QUADS", output.row_quads())
                .int("OUTPUT_HEAD_QUADS", if output.copies > 1 { output.quads() } else { job.value_size() / 4 })
        });
        let grid = move |extent: &Extent| {
            let shares = (heads.kv - 1) * splits + splits.min(extent.most_pages);
            [shares, (extent.longest_span * row_queries).div_ceil(tile), extent.spans]
        };
        let attend = Dispatch::new(kernel.switch("SPLIT", splits > 1), grid)
            .bind("queries", &job.queries.buffer)
            .bind("keys", job.cache.keys)
            .bind("values", job.cache.values)
            .bind("selected", job.selection.map(|selection| &selection.places));
        if splits == 1 {
            self.forget_bytes(output);
            self.push(attend.bind("output", &output.buffer));
            return Ok(());
        }
        let count = u64::from(self.bucket.capacity() * heads.query * splits);
        let shares = self.workspace.scratch("attention shares", count * u64::from(job.value_size()) * 4)?;
        let softmaxes = self.workspace.scratch("attention softmaxes", count * 8)?;
        for dispatch in [attend, self.also_as_bytes(Self::per_item(combine, output.row_quads()), output)?] {
            self.push(dispatch.bind("shares", &shares).bind("softmaxes", &softmaxes).bind("output", &output.buffer));
        }
        Ok(())
    }

    /// The portable kernel, and how many queries its workgroup has.
    fn on_floats(&self, job: &Attending) -> (Variant, u32) {
        // Eight queries of 256 channels, with their scores, just exceed the workgroup memory that every device has.
        let most = if job.heads.size < 256 { 8 } else { 4 };
        let fills_up = self.bucket == Bucket::Many && job.selection.is_none();
        let tile = if fills_up { most } else { job.group().div_ceil(job.group().div_ceil(most)) };
        let key_teams = 1 << (16 * PAGE_TOKENS as u32 / job.value_size()).min(PAGE_TOKENS as u32).ilog2();
        (Variant::new("attend").int("QUERIES", tile).int("KEY_TEAMS", key_teams), tile)
    }

    /// The cooperative kernel, if the heads are whole fragments and there are queries enough to fill some.
    fn on_matrices(&self, job: &Attending) -> Option<(Variant, u32)> {
        let cooperative = self.cooperative()?;
        let Cooperative { side, subgroup_threads, .. } = cooperative;
        let (size, many) = (job.heads.size, self.bucket == Bucket::Many);
        let staged_size = if job.values_in_keys.is_some() { size } else { 2 * size };
        if staged_size > 4 * TEAM_CHANNELS || (!many && job.group() < side / 2 + 1) {
            return None;
        }
        // With few queries, the subgroups share a head instead.
        let team_counts = if many { [1, 2, 4] } else { [4, 2, 1] };
        let channel_teams = team_counts.into_iter().find(|teams| {
            size <= teams * TEAM_CHANNELS
                && [size, job.value_size()].iter().all(|size| size.is_multiple_of(teams * side))
        })?;
        let query_teams = match (many, channel_teams) {
            (true, 1) => 4,
            _ if many || job.group() >= 2 * side => 2,
            _ => 1,
        };
        // Many queries keep many scores in workgroup memory, and then fewer workgroups run at once.
        let narrow = staged_size <= if many { 128 } else { 256 } && channel_teams * query_teams <= 4;
        let variant = on_fragments("attend_cooperative", cooperative)
            .switch("VALUES_IN_KEYS", job.values_in_keys.is_some())
            .int("KEYS", if narrow { 32 } else { 16 })
            .int("QUERY_TEAMS", query_teams)
            .int("CHANNEL_TEAMS", channel_teams)
            .int("THREADS", query_teams * channel_teams * subgroup_threads.max(side));
        Some((variant, query_teams * side))
    }

    /// Into how many parts to cut the context, so that there are workgroups enough to fill the device.
    fn splits(&self, workgroups: u32) -> u32 {
        let wanted = if self.caps.software { 8 } else { 512 };
        (wanted / workgroups).clamp(1, 64)
    }
}
