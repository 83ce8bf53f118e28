//! Flash attention over the paged KV cache: the choice of kernel, and how its work is cut.
//!
//! A large batch has queries enough to fill the device, so a workgroup takes a tile of them through the whole context.
//! A small batch has not, so the context is split among workgroups (split-KV, or flash-decoding), and `split_kv_reduce`
//! joins their partial results. For a short context that second dispatch costs more than splitting saves, and
//! `single_pass_decode` does all in one. The context's length is not known when a plan is recorded, so the plan has
//! both ways, and each step gives one of them an empty grid.

use super::{Heads, KvCache, MAX_HEAD_SIZE};
use crate::Result;
use crate::gpu::{Cooperative, Dispatch, Variant};
use crate::kernels::grid::Axis;
use crate::kernels::matmul::with_int8_output;
use crate::kernels::plan_config::coopmat_variant;
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{
    BLOCK, Bucket, DynamicDims, MatmulInput, PAGE_TOKENS, PlanConfig, Recorder, Scratch, Selection, Tensor,
};

/// One warp's registers hold so many channels of a query and of its sum of values.
const WARP_CHANNELS: u32 = 144;
/// Beyond so many pages, splitting a context saves more time than joining the splits takes.
const MAX_SINGLE_PASS_PAGES: u32 = 20;
/// In `single_pass_decode` every head of every token reads the keys for itself, so more of those allow fewer pages.
const SINGLE_PASS_PAGES_OF_ALL_HEADS: u32 = 2560;

static OUTPUT: Scratch = Scratch::new("attention output");
static PARTIAL_OUTPUTS: Scratch = Scratch::new("split-KV partial outputs");
static PARTIAL_SOFTMAXES: Scratch = Scratch::new("split-KV partial softmaxes");

/// Which positions of its sequence a token attends to, within any sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Causality {
    /// A token sees the positions up to its own.
    Causal,
    /// All tokens of a span see the positions up to the limit that the span states. Only drafts do this.
    NonCausal,
}

/// Attention in its most general form.
pub(in crate::kernels) struct Attention<'a> {
    /// The head size is that of queries and keys.
    pub heads: Heads,
    pub cache: KvCache<'a>,
    /// In latent attention, the values are so many first channels of the keys.
    pub values_in_keys: Option<u32>,
    /// The scores are multiplied by this before the softmax.
    pub scale: f32,
    pub causality: Causality,
    /// In sparse attention, each token attends to these positions alone.
    pub selection: Option<&'a Selection>,
    /// The queries and the output have the heads side by side, or a row for each head.
    pub queries: &'a Tensor,
    pub output: &'a Tensor,
}

/// Computes `softmax(q·k / sqrt(head size)) · v` over the positions that each token sees.
pub fn flash_attention(
    recorder: &mut Recorder,
    queries: &Tensor,
    heads: Heads,
    cache: KvCache,
    causality: Causality,
) -> Result<MatmulInput> {
    assert!(heads.size <= MAX_HEAD_SIZE, "{heads:?}");
    let output = &recorder.tensor(&OUTPUT, heads.query_width())?;
    let scale = (heads.size as f32).powf(-0.5);
    let op = Attention { heads, cache, values_in_keys: None, scale, causality, selection: None, queries, output };
    record_attention(recorder, &op)
}

/// Records the kernels for short and for long contexts, and returns the output.
pub(in crate::kernels) fn record_attention(recorder: &mut Recorder, op: &Attention) -> Result<MatmulInput> {
    op.assert_shapes(recorder.config.bucket);
    let single_pass_pages = op.single_pass_pages(recorder.config);
    if single_pass_pages > 0 {
        record_single_pass(recorder, op, single_pass_pages)?;
    }
    // The single pass always writes an int8 copy, so the output has one whenever the other way writes one too.
    record_flash(recorder, op, single_pass_pages)
}

fn record_single_pass(recorder: &mut Recorder, op: &Attention, max_pages: u32) -> Result<()> {
    let (config, heads) = (recorder.config, op.heads);
    // Large workgroups end sooner, as long as a large GPU can run them all at once.
    let max_threads = if config.bucket.capacity() * heads.query <= 256 { 512 } else { 256 };
    let threads = 1 << config.widest_workgroup().clamp(128, max_threads).ilog2();
    let work = Work { queries_per_token: heads.group(), kv_splits: 1 };
    let variant = op
        .specialise(config, Variant::new("attention/single_pass_decode"), work)
        .switch("SUBGROUPS", true)
        .int("THREADS", threads)
        .int("THREAD_GROUP_SIZE", heads.size / 4)
        .int("THREAD_GROUP_BITS", (heads.size / 4).ilog2());
    let grid = move |dims: &DynamicDims| {
        let spans = if dims.max_pages <= max_pages { dims.spans } else { 0 };
        [heads.kv, dims.longest_span * heads.group(), spans]
    };
    let (dispatch, _) = with_int8_output(recorder, op.bind(Dispatch::new(variant, grid)), op.output)?;
    recorder.push(dispatch)
}

/// Records flash attention for contexts of more than `skipped_pages`.
fn record_flash(recorder: &mut Recorder, op: &Attention, skipped_pages: u32) -> Result<MatmulInput> {
    let (config, heads, output) = (recorder.config, op.heads, op.output);
    let FlashKernel { variant, tile } = coopmat_kernel(config, op).unwrap_or_else(|| portable_kernel(config, op));
    // A workgroup keeps to one token if tokens have keys of their own, or are too few to be worth sharing any.
    let one_token_a_tile = op.selection.is_some() || !config.is_large_batch();
    let queries_per_token = if one_token_a_tile { heads.group().next_multiple_of(tile) } else { heads.group() };
    let kv_splits = match config.bucket {
        Bucket::Small(tokens) => kv_splits(config, tokens * heads.kv * queries_per_token / tile),
        Bucket::Medium(_) | Bucket::Large => 1,
    };
    let work = Work { queries_per_token, kv_splits };
    let if_long = move |dims: &DynamicDims, count| if dims.max_pages > skipped_pages { count } else { 0 };
    let grid = move |dims: &DynamicDims| {
        let heads_and_splits = (heads.kv - 1) * kv_splits + kv_splits.min(dims.max_pages);
        [heads_and_splits, (dims.longest_span * queries_per_token).div_ceil(tile), if_long(dims, dims.spans)]
    };
    let flash = op.bind(Dispatch::new(op.specialise(config, variant, work).switch("SPLIT_KV", kv_splits > 1), grid));
    if kv_splits == 1 {
        recorder.push_foldable(flash, Axis::Y)?;
        return Ok(MatmulInput::plain(output));
    }

    let partials = u64::from(config.bucket.capacity() * heads.query * kv_splits);
    let partial_outputs = recorder.workspace.buffer(&PARTIAL_OUTPUTS, 0, partials * u64::from(op.value_size()) * 4)?;
    let partial_softmaxes = recorder.workspace.buffer(&PARTIAL_SOFTMAXES, 0, partials * 8)?;
    let bind_partials = |dispatch: Dispatch<DynamicDims>| {
        dispatch.bind("partials", &partial_outputs).bind("softmax_states", &partial_softmaxes)
    };
    recorder.push_foldable(bind_partials(flash), Axis::Y)?;

    // The threads of the reduction form groups, each of which reads some of the splits.
    let thread_groups = kv_splits.next_power_of_two().min(16);
    let group_vec4s = (64 / thread_groups).max(BLOCK / 4);
    let variant = op
        .specialise(config, Variant::new("attention/split_kv_reduce"), work)
        .int("THREADS", thread_groups * group_vec4s)
        .int("THREAD_GROUP_SIZE", group_vec4s);
    let workgroups = output.token_vec4s().div_ceil(group_vec4s);
    let reduce = Dispatch::new(variant, move |dims: &DynamicDims| [workgroups, if_long(dims, dims.rows), 1]);
    let (reduce, result) = with_int8_output(recorder, op.bind(reduce), output)?;
    recorder.push(bind_partials(reduce))?;
    Ok(result)
}

/// How the queries and the context are cut.
#[derive(Clone, Copy)]
struct Work {
    /// The query heads of one KV head, rounded up to a tile if tiles keep to one token.
    queries_per_token: u32,
    kv_splits: u32,
}

impl Attention<'_> {
    fn value_size(&self) -> u32 {
        self.values_in_keys.unwrap_or(self.heads.size)
    }

    fn assert_shapes(&self, bucket: Bucket) {
        let heads = self.heads;
        assert!(heads.query.is_multiple_of(heads.kv), "{heads:?}");
        if self.values_in_keys.is_none() {
            self.queries.assert_shape(Shape::tokens(bucket, heads.query_width()));
            self.output.assert_shape(Shape::tokens(bucket, heads.query_width()));
        } else {
            assert_eq!(self.queries.stride(), heads.size, "a query is as long as a cached key");
            self.queries.assert_shape(Shape::tokens(bucket, self.value_size()).rows_per_token(heads.query).or_wider());
            self.output.assert_shape(Shape::tokens(bucket, self.value_size()).rows_per_token(heads.query));
        }
        if let Some(selection) = self.selection {
            assert_eq!(heads.kv, 1, "a selection lists slots of a cache with one KV head");
            assert_holds(&selection.slots, selection.top_k, "a selection");
        }
    }

    /// Returns the most pages of a context that `single_pass_decode` takes, or 0 where it does not apply.
    fn single_pass_pages(&self, config: PlanConfig) -> u32 {
        let Bucket::Small(tokens) = config.bucket else { return 0 };
        let size = self.heads.size;
        let is_plain = self.selection.is_none() && self.values_in_keys.is_none();
        // A workgroup writes whole blocks, and a subgroup has whole heads.
        let fits = size >= BLOCK && size.is_power_of_two() && size / 4 <= config.caps.min_subgroup_threads;
        if !is_plain || !fits || !config.caps.subgroups {
            return 0;
        }
        (SINGLE_PASS_PAGES_OF_ALL_HEADS / (tokens * self.heads.query)).min(MAX_SINGLE_PASS_PAGES)
    }

    /// Sets the constants of a kernel that imports `lib/attention`.
    fn specialise(&self, config: PlanConfig, variant: Variant, work: Work) -> Variant {
        let (output, value_vec4s) = (self.output, self.value_size() / 4);
        self.heads
            .specialise(config, variant, self.queries)
            .switch("NON_CAUSAL", self.causality == Causality::NonCausal)
            .switch("SPARSE", self.selection.is_some())
            .float("SCALE", std::f32::consts::LOG2_E * self.scale)
            .int("TOP_K", self.selection.map_or(0, |selection| selection.top_k))
            .int("SPLITS", work.kv_splits)
            .int("ROW_QUERIES", work.queries_per_token)
            .int("VALUE_VEC4S", value_vec4s)
            .int("OUTPUT_VEC4S", output.token_vec4s())
            .int("OUTPUT_HEAD_VEC4S", if output.rows_per_token > 1 { output.vec4s() } else { value_vec4s })
    }

    fn bind(&self, dispatch: Dispatch<DynamicDims>) -> Dispatch<DynamicDims> {
        dispatch
            .bind("queries", &self.queries.buffer)
            .bind("keys", self.cache.keys)
            .bind("values", self.cache.values)
            .bind("selected", self.selection.map(|selection| &selection.slots))
            .bind("output", &self.output.buffer)
    }
}

/// A flash attention kernel, and the number of queries that one of its workgroups takes.
struct FlashKernel {
    variant: Variant,
    tile: u32,
}

fn portable_kernel(config: PlanConfig, op: &Attention) -> FlashKernel {
    // Eight queries of 256 channels, with their scores, just exceed the workgroup memory that every device has.
    let max_tile = if op.heads.size < 256 { 8 } else { 4 };
    let group = op.heads.group();
    let tiles_span_tokens = config.is_large_batch() && op.selection.is_none();
    let tile = if tiles_span_tokens { max_tile } else { group.div_ceil(group.div_ceil(max_tile)) };
    let key_groups = 1 << (16 * PAGE_TOKENS as u32 / op.value_size()).min(PAGE_TOKENS as u32).ilog2();
    let variant = Variant::new("attention/flash_attention").int("QUERIES", tile).int("KEY_GROUPS", key_groups);
    FlashKernel { variant, tile }
}

/// Uses cooperative matrices if the heads are whole fragments and there are queries enough to fill some.
fn coopmat_kernel(config: PlanConfig, op: &Attention) -> Option<FlashKernel> {
    let coopmat = config.coopmat()?;
    let Cooperative { side, subgroup_threads, .. } = coopmat;
    let (size, group, is_large_batch) = (op.heads.size, op.heads.group(), config.is_large_batch());
    let staged_size = if op.values_in_keys.is_some() { size } else { 2 * size };
    if staged_size > 4 * WARP_CHANNELS || (!is_large_batch && group < side / 2 + 1) {
        return None;
    }
    // With few queries, the warps share the channels of a head instead.
    let candidates = if is_large_batch { [1, 2, 4] } else { [4, 2, 1] };
    let channel_warps = candidates.into_iter().find(|warps| {
        size <= warps * WARP_CHANNELS
            && size.is_multiple_of(warps * side)
            && op.value_size().is_multiple_of(warps * side)
    })?;
    let query_warps = if is_large_batch && channel_warps == 1 {
        4
    } else if is_large_batch || group >= 2 * side {
        2
    } else {
        1
    };
    // Many queries keep many scores in workgroup memory, and then fewer workgroups run at once.
    let max_narrow_size = if is_large_batch { 128 } else { 256 };
    let is_narrow = staged_size <= max_narrow_size && channel_warps * query_warps <= 4;
    let variant = coopmat_variant("attention/flash_attention_coopmat", coopmat)
        .switch("VALUES_IN_KEYS", op.values_in_keys.is_some())
        .int("KEYS", if is_narrow { 32 } else { 16 })
        .int("QUERY_WARPS", query_warps)
        .int("CHANNEL_WARPS", channel_warps)
        .int("THREADS", query_warps * channel_warps * subgroup_threads.max(side));
    Some(FlashKernel { variant, tile: query_warps * side })
}

/// Returns into how many parts to cut the context, so that there are workgroups enough to fill the device.
fn kv_splits(config: PlanConfig, workgroups: u32) -> u32 {
    let wanted = if config.caps.software { 8 } else { 512 };
    (wanted / workgroups).clamp(1, 64)
}
