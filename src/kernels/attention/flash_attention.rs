//! Flash attention over the paged KV cache: which dispatches a plan gets.
//!
//! Decode spans and prefill spans each have a dispatch of their own. Where their queries are too few to fill the device,
//! the context is split among workgroups (split-KV, or flash-decoding), and `split_kv_reduce` joins the partial results.
//! For a few rows with short contexts that second dispatch costs more than splitting saves, and `single_pass_decode`
//! does all in one. A step's spans are not known when a plan is recorded, so the plan has every way that its bucket may
//! need, and a step gives empty grids to those that it does not.

use super::flash_kernel::FlashKernel;
use super::work::{Spans, Work};
use super::{Heads, KvCache, KvFormat, MAX_HEAD_SIZE};
use crate::Result;
use crate::gpu::{Buffer, Dispatch, Variant};
use crate::kernels::grid::Axis;
use crate::kernels::matmul::{Encoded, Encoding, preferred_encoding, with_int8_output};
use crate::kernels::shapes::{Shape, assert_holds};
use crate::kernels::{
    BLOCK, Bucket, DynamicDims, MatmulInput, Matrix, PlanConfig, Recorder, Scratch, Selection, Tensor,
};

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
    /// All tokens of a span see the positions up to the limit that the span states, as in encoders and some drafts.
    NonCausal,
}

/// How the scores `q·k` become weights.
#[derive(Clone, Copy)]
pub struct Softmax<'a> {
    pub causality: Causality,
    /// The scores are multiplied by this. `None` stands for `1 / sqrt(head size)`.
    pub scale: Option<f32>,
    /// Attention sinks: for each query head, the score of one more key, which has no value. It is not scaled.
    pub sinks: Option<&'a Buffer>,
}

impl From<Causality> for Softmax<'_> {
    fn from(causality: Causality) -> Self {
        Self { causality, scale: None, sinks: None }
    }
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
    pub sinks: Option<&'a Buffer>,
    pub causality: Causality,
    /// In sparse attention, each token attends to these positions alone.
    pub selection: Option<&'a Selection>,
    /// The queries and the output have the heads side by side, or a row for each head.
    pub queries: &'a Tensor,
    pub output: &'a Tensor,
    /// If there is one, this copy in f16 is written in place of the output.
    pub f16_output: Option<Encoded>,
}

/// Computes `softmax(q·k) · v` over the positions that each token sees. A caller whose result goes into just one
/// matmul passes that matrix as `reader`. The result may then be written in f16 for it, and not in f32.
pub fn flash_attention<'a>(
    recorder: &mut Recorder,
    queries: &Tensor,
    heads: Heads,
    cache: KvCache,
    softmax: impl Into<Softmax<'a>>,
    reader: Option<&Matrix>,
) -> Result<MatmulInput> {
    assert!(heads.size <= MAX_HEAD_SIZE, "{heads:?}");
    let output = &recorder.tensor(&OUTPUT, heads.query_width())?;
    let Softmax { causality, scale, sinks } = softmax.into();
    let scale = scale.unwrap_or((heads.size as f32).powf(-0.5));
    // The result needs no scale if the values are f16 themselves, and the GEMM sums in f32.
    let config = recorder.config;
    let reader = reader.filter(|_| config.kv_format == KvFormat::F16 && config.coopmat().is_some());
    let encoding = reader.map(|matrix| preferred_encoding(config, matrix)).filter(|encoding| encoding.is_f16());
    let f16_output = encoding.map(|encoding| Encoded::allocate_unscaled(recorder, output, encoding)).transpose()?;
    let op = Attention {
        heads,
        cache,
        values_in_keys: None,
        scale,
        sinks,
        causality,
        selection: None,
        queries,
        output,
        f16_output,
    };
    record_attention(recorder, &op)
}

/// Records the kernels for every step of the bucket, and returns the output.
pub(in crate::kernels) fn record_attention(recorder: &mut Recorder, op: &Attention) -> Result<MatmulInput> {
    op.assert_shapes(recorder.config.bucket);
    if recorder.config.is_large_batch() {
        record_flash(recorder, op, Spans::Decode, 0)?;
        return record_flash(recorder, op, Spans::Prefill, 0);
    }
    let single_pass_pages = op.single_pass_pages(recorder.config);
    if single_pass_pages > 0 {
        record_single_pass(recorder, op, single_pass_pages)?;
    }
    // The single pass always writes an int8 copy, so the output has one whenever the other way writes one too.
    record_flash(recorder, op, Spans::All, single_pass_pages)
}

fn record_single_pass(recorder: &mut Recorder, op: &Attention, max_pages: u32) -> Result<()> {
    let (config, heads) = (recorder.config, op.heads);
    // Large workgroups end sooner, as long as a large GPU can run them all at once.
    let max_threads = if config.bucket.capacity() * heads.query <= 256 { 512 } else { 256 };
    let threads = 1 << config.widest_workgroup().clamp(128, max_threads).ilog2();
    let variant = op
        .specialise(config, Variant::new("attention/single_pass_decode"), Spans::All, heads.group())
        .switch("SUBGROUPS", true)
        .int("THREADS", threads)
        .int("THREAD_GROUP_SIZE", heads.size / 4)
        .int("THREAD_GROUP_BITS", (heads.size / 4).ilog2());
    let grid = move |dims: &DynamicDims| [heads.kv, dims.rows * heads.group(), u32::from(dims.max_pages <= max_pages)];
    let (dispatch, _) = op.with_int8_copy(recorder, op.bind(Dispatch::new(variant, grid)))?;
    recorder.push(dispatch)
}

/// Records flash attention for some of a step's spans, if the step has a context of more than `skipped_pages`.
fn record_flash(recorder: &mut Recorder, op: &Attention, spans: Spans, skipped_pages: u32) -> Result<MatmulInput> {
    let (config, output) = (recorder.config, op.output);
    let FlashKernel { variant, tile } = FlashKernel::choose(config, op, spans);
    let work = Work::new(config, op, spans, tile);
    // In a small bucket the reduction also writes the int8 copy, if there is one, so it runs in all steps or in none.
    let is_always_reduced = spans == Spans::All && work.max_splits > 1 && op.f16_output.is_none();
    let partials = work.max_partials();
    let partial_outputs = recorder.workspace.buffer(&PARTIAL_OUTPUTS, 0, partials * u64::from(op.value_size()) * 4)?;
    let partial_softmaxes = recorder.workspace.buffer(&PARTIAL_SOFTMAXES, 0, 4 + partials * 8)?;
    let bind = |dispatch: Dispatch<DynamicDims>| {
        op.bind(dispatch).bind("partials", &partial_outputs).bind("partial_softmaxes", &partial_softmaxes)
    };

    let variant =
        op.specialise(config, variant, spans, work.queries_per_token).switch("ALWAYS_REDUCED", is_always_reduced);
    let grid = move |dims: &DynamicDims| if dims.max_pages > skipped_pages { work.grid(dims) } else { [0; 3] };
    recorder.push_foldable(bind(Dispatch::new(variant, grid)), Axis::Y)?;
    if work.max_splits == 1 {
        return Ok(op.result());
    }

    // The threads of the reduction form groups, each of which reads some of the splits.
    let thread_groups = if spans == Spans::All { work.max_splits.next_power_of_two().min(16) } else { 2 };
    let group_vec4s = (64 / thread_groups).max(BLOCK / 4);
    let variant = op
        .specialise(config, Variant::new("attention/split_kv_reduce"), spans, work.queries_per_token)
        .int("THREADS", thread_groups * group_vec4s)
        .int("THREAD_GROUP_SIZE", group_vec4s);
    let workgroups = output.token_vec4s().div_ceil(group_vec4s);
    let grid = move |dims: &DynamicDims| {
        let runs = dims.max_pages > skipped_pages && (is_always_reduced || work.splits(dims) > 1);
        [workgroups, spans.rows(dims), u32::from(runs)]
    };
    let reduce = bind(Dispatch::new(variant, grid));
    let (reduce, result) = if is_always_reduced { op.with_int8_copy(recorder, reduce)? } else { (reduce, op.result()) };
    recorder.push(reduce)?;
    Ok(result)
}

impl Attention<'_> {
    pub(super) fn value_size(&self) -> u32 {
        self.values_in_keys.unwrap_or(self.heads.size)
    }

    fn result(&self) -> MatmulInput {
        match &self.f16_output {
            Some(encoded) => MatmulInput::encoded_only(self.output, encoded.clone()),
            None => MatmulInput::plain(self.output),
        }
    }

    /// Has a kernel that imports `lib/attention_partials` write an int8 copy too, unless the output is in f16.
    fn with_int8_copy(
        &self,
        recorder: &mut Recorder,
        dispatch: Dispatch<DynamicDims>,
    ) -> Result<(Dispatch<DynamicDims>, MatmulInput)> {
        if self.f16_output.is_some() {
            Ok((dispatch, self.result()))
        } else {
            with_int8_output(recorder, dispatch, self.output)
        }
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
        if let Some(sinks) = self.sinks {
            assert_holds(sinks, heads.query, "the attention sinks");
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
    fn specialise(&self, config: PlanConfig, variant: Variant, spans: Spans, queries_per_token: u32) -> Variant {
        let (output, value_vec4s) = (self.output, self.value_size() / 4);
        self.heads
            .specialise(config, variant, self.queries)
            .switch("NON_CAUSAL", self.causality == Causality::NonCausal)
            .switch("DECODE_SPANS", spans == Spans::Decode)
            .switch("PREFILL_SPANS", spans == Spans::Prefill)
            .switch("SPARSE", self.selection.is_some())
            .switch("F16", self.f16_output.is_some())
            .switch("TILES", self.f16_output.as_ref().is_some_and(|copy| copy.encoding == Encoding::F16Tiles))
            .switch("SINKS", self.sinks.is_some())
            .float("SCALE", std::f32::consts::LOG2_E * self.scale)
            .int("TOP_K", self.selection.map_or(0, |selection| selection.top_k))
            .int("ROW_QUERIES", queries_per_token)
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
            .bind("sinks", self.sinks)
            .bind("output", &self.output.buffer)
            .bind("f16_values", self.f16_output.as_ref().map(|copy| &copy.values))
    }
}
