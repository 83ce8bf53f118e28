//! Attention over the paged cache: the choice of kernel, and how the work is cut.

use crate::Result;
use crate::gpu::{Cooperative, Dispatch, Variant};
use crate::kernels::matmul::tiling::on_fragments;
use crate::kernels::mla::indexer::Selection;
use crate::kernels::{BLOCK, Bucket, Extent, Heads, KvCache, PAGE_TOKENS, Recorder, Tensor};

/// What one subgroup's registers hold of a query and of its sum of values.
const TEAM_CHANNELS: u32 = 144;
/// Beyond this, splitting a context saves more time than joining the splits takes.
const MOST_SHORT_PAGES: u32 = 20;
/// In `single_pass_decode` every head of every row reads the keys for itself, so more of those allow fewer pages.
const SHORT_PAGES_OF_ALL_HEADS: u32 = 2560;

/// Attention in its most general form.
pub(in crate::kernels) struct Attending<'a> {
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

    fn bind(&self, dispatch: Dispatch<Extent>) -> Dispatch<Extent> {
        dispatch
            .bind("queries", &self.queries.buffer)
            .bind("keys", self.cache.keys)
            .bind("values", self.cache.values)
            .bind("selected", self.selection.map(|selection| &selection.places))
            .bind("output", &self.output.buffer)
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

    /// Records both ways to attend, if both apply. The longest context of each step decides which one runs.
    pub(in crate::kernels) fn attend_to(&mut self, job: &Attending) -> Result<()> {
        let short_pages = self.short_pages(job);
        if short_pages > 0 {
            self.attend_short(job, short_pages)?;
        }
        self.attend_long(job, short_pages)
    }

    /// Up to how many pages a context is short. It is 0 where `single_pass_decode` does not apply.
    fn short_pages(&self, job: &Attending) -> u32 {
        let Bucket::Few(rows) = self.bucket else { return 0 };
        let size = job.heads.size;
        let is_plain = job.selection.is_none() && job.values_in_keys.is_none() && job.output.copies == 1;
        // A workgroup writes whole blocks, and a subgroup has whole heads.
        let fits = size >= BLOCK && size.is_power_of_two() && size / 4 <= self.caps.least_subgroup_threads;
        if !is_plain || !fits || !self.caps.subgroups {
            return 0;
        }
        (SHORT_PAGES_OF_ALL_HEADS / (rows * job.heads.query)).min(MOST_SHORT_PAGES)
    }

    fn attend_short(&mut self, job: &Attending, short_pages: u32) -> Result<()> {
        let (heads, group) = (job.heads, job.group());
        // Large workgroups end sooner, as long as a large GPU can run them all at once.
        let most_threads = if self.bucket.capacity() * heads.query <= 256 { 512 } else { 256 };
        let threads = 1 << self.widest_workgroup().clamp(128, most_threads).ilog2();
        let variant = (self.on_job(Variant::new("attention/single_pass_decode"), job, group, 1))
            .switch("SUBGROUPS", true)
            .int("THREADS", threads)
            .int("TEAM_QUADS", heads.size / 4)
            .int("TEAM_BITS", (heads.size / 4).ilog2());
        let grid = move |extent: &Extent| {
            [heads.kv, extent.longest_span * group, if extent.most_pages <= short_pages { extent.spans } else { 0 }]
        };
        let attend = self.also_as_bytes(job.bind(Dispatch::new(variant, grid)), job.output)?;
        self.push(attend);
        Ok(())
    }

    fn attend_long(&mut self, job: &Attending, short_pages: u32) -> Result<()> {
        let (heads, output) = (job.heads, job.output);
        let (kernel, tile) = self.on_matrices(job).unwrap_or_else(|| self.on_floats(job));
        // A workgroup keeps to one row if rows have keys of their own, or are too few to be worth sharing any.
        let rows_apart = job.selection.is_some() || self.bucket != Bucket::Many;
        let row_queries = if rows_apart { job.group().next_multiple_of(tile) } else { job.group() };
        let splits = match self.bucket {
            Bucket::Few(rows) => self.splits(rows * heads.kv * row_queries / tile),
            Bucket::Many => 1,
        };
        let if_long = move |extent: &Extent, count| if extent.most_pages > short_pages { count } else { 0 };
        let grid = move |extent: &Extent| {
            let shares = (heads.kv - 1) * splits + splits.min(extent.most_pages);
            [shares, (extent.longest_span * row_queries).div_ceil(tile), if_long(extent, extent.spans)]
        };
        let kernel = self.on_job(kernel, job, row_queries, splits).switch("SPLIT", splits > 1);
        let attend = job.bind(Dispatch::new(kernel, grid));
        if splits == 1 {
            self.forget_bytes(output);
            self.push(attend);
            return Ok(());
        }
        let teams = splits.next_power_of_two().min(16);
        let team_quads = (64 / teams).max(BLOCK / 4);
        let threads = teams * team_quads;
        let combine = self.on_job(Variant::new("attention/split_kv_reduce"), job, row_queries, splits);
        let groups = output.row_quads().div_ceil(team_quads);
        let grid = move |extent: &Extent| [groups, if_long(extent, extent.rows), 1];
        let combine = job.bind(Dispatch::new(combine.int("THREADS", threads).int("TEAM_QUADS", team_quads), grid));

        let count = u64::from(self.bucket.capacity() * heads.query * splits);
        let shares = self.workspace.scratch("attention shares", count * u64::from(job.value_size()) * 4)?;
        let softmaxes = self.workspace.scratch("attention softmaxes", count * 8)?;
        for dispatch in [attend, self.also_as_bytes(combine, output)?] {
            self.push(dispatch.bind("shares", &shares).bind("softmaxes", &softmaxes));
        }
        Ok(())
    }

    /// For a kernel that imports `lib/attention`.
    fn on_job(&self, variant: Variant, job: &Attending, row_queries: u32, splits: u32) -> Variant {
        let (output, value_quads) = (job.output, job.value_size() / 4);
        self.on_heads(variant, job.heads, job.queries)
            .switch("HORIZON", self.to_horizon)
            .switch("SELECTED", job.selection.is_some())
            .float("SCALE", std::f32::consts::LOG2_E * job.scale)
            .int("TOP_K", job.selection.map_or(0, |selection| selection.top_k))
            .int("SPLITS", splits)
            .int("ROW_QUERIES", row_queries)
            .int("VALUE_QUADS", value_quads)
            .int("OUTPUT_QUADS", output.row_quads())
            .int("OUTPUT_HEAD_QUADS", if output.copies > 1 { output.quads() } else { value_quads })
    }

    /// The portable kernel, and how many queries its workgroup has.
    fn on_floats(&self, job: &Attending) -> (Variant, u32) {
        // Eight queries of 256 channels, with their scores, just exceed the workgroup memory that every device has.
        let most = if job.heads.size < 256 { 8 } else { 4 };
        let fills_up = self.bucket == Bucket::Many && job.selection.is_none();
        let tile = if fills_up { most } else { job.group().div_ceil(job.group().div_ceil(most)) };
        let key_teams = 1 << (16 * PAGE_TOKENS as u32 / job.value_size()).min(PAGE_TOKENS as u32).ilog2();
        (Variant::new("attention/flash_attention").int("QUERIES", tile).int("KEY_TEAMS", key_teams), tile)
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
        let variant = on_fragments("attention/flash_attention_coopmat", cooperative)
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
