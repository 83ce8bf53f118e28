//! Memory planning: the one answer to "does it fit?", for the engine and for every front end.
//!
//! A device holds four things:
//!
//! - The **weights**. Their size follows from the tensors' headers, or from the config alone, and the format.
//! - **Scratch**: activations, logits and the sampler's buffers. It is not estimated. [`scratch`](super::scratch)
//!   records every plan that the engine could run against an allocator that only counts. That also checks each buffer
//!   against the device's binding limit and each dispatch against its grid limit, before any weight is loaded.
//! - The **state of each sequence** that does not grow with its length: recurrent state and sliding-window rings.
//! - The **KV cache**, which takes so many bytes for each token.
//!
//! A [`MemoryPlan`] is those figures for one weight format. It is plain data, made once, and all questions about a
//! budget, a context or a number of sequences are then arithmetic. [`fit`](super::fit) turns it into the sizes that
//! the engine may grow to: the KV cache gets what the rest leaves, and experts move to host memory if nothing is left.

use std::ops::Range;

use super::device::REFERENCE_CAPS;
use super::scratch::{activation_bytes, step_buffer_bytes};
use super::spec::ModelSpec;
use crate::engine::cache::{CacheConfig, CacheSize, fewest_states, most_sequences};
use crate::engine::options::EngineOptions;
use crate::engine::runner::StepBufferShape;
use crate::gpu::Caps;
use crate::kernels::PAGE_TOKENS;
use crate::layers::{Rank, StateSpec};
use crate::weights::{Layout, Partition};
use crate::{KvFormat, Quant, Result};

/// A context that nobody asked for must hold at least this many tokens.
pub const SMALLEST_DEFAULT_CONTEXT: usize = 256;
/// This is set aside for what no buffer accounts for: pipelines, staging and the gaps in the driver's allocator.
const DRIVER_RESERVE_BYTES: u64 = 32 << 20;

/// The memory that some layers of a model take on one device, in one weight format. The last layers come with the LM
/// head and the draft.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    pub quant: Quant,
    /// The weights, with those of LoRA adapters and of a draft.
    pub weight_bytes: u64,
    /// The part of the weights that is experts, and so could stay in host memory.
    pub(super) expert_bytes: u64,
    pub(super) layers: Range<usize>,
    pub(super) rank: Rank,
    /// The scratch that the plans allocate as they are recorded. It does not depend on the number of sequences.
    activation_bytes: u64,
    /// The memory that is set aside beyond all buffers.
    pub(in crate::engine) reserve_bytes: u64,
    pub(super) step_buffers: StepBufferShape,
    pub(super) state: StateSpec,
    pub(super) kv_format: KvFormat,
    pub(super) caps: Caps,
    /// The number of sequences that the options ask for.
    pub(super) max_sequences: usize,
    /// The shortest context that is acceptable: the one in the options, or else a small default.
    pub(super) min_context: usize,
    /// The longest context that is of use: the one in the options, or else the model's.
    pub(super) max_context: usize,
    /// The longest context that the model allows.
    model_context: usize,
    pub(super) cache_tokens: Option<usize>,
    pub(super) snapshot_bytes: u64,
}

/// Makes the memory plans of some layers.
///
/// Kernels differ a little in their scratch, by device and by weight format. Every plan sets aside at least what the
/// most demanding format needs on the reference device. So one figure for scratch holds for all formats, and a device
/// agrees with an inspection that knew no device, unless its kernels need more.
pub(super) struct MemoryPlanner<'a> {
    spec: &'a ModelSpec,
    layers: Range<usize>,
    options: &'a EngineOptions,
    /// A plan for the reference device in each format that the checkpoint can be loaded in.
    reference_plans: Vec<MemoryPlan>,
}

impl<'a> MemoryPlanner<'a> {
    pub fn new(spec: &'a ModelSpec, layers: Range<usize>, options: &'a EngineOptions) -> Self {
        let mut planner = Self { spec, layers, options, reference_plans: Vec::new() };
        let plans = Quant::ALL.into_iter().filter_map(|quant| planner.measure(quant, REFERENCE_CAPS).ok());
        planner.reference_plans = plans.collect();
        planner
    }

    /// Plans for a device with `caps`. It fails if the checkpoint cannot be loaded in this format, or if a buffer or a
    /// grid would be beyond the device's limits.
    pub fn plan(&self, quant: Quant, caps: Caps) -> Result<MemoryPlan> {
        let mut plan = match self.reference_plans.iter().find(|plan| plan.quant == quant && plan.caps == caps) {
            Some(known) => known.clone(),
            None => self.measure(quant, caps)?,
        };
        let floor = self.reference_plans.iter().map(|plan| plan.activation_bytes).max().unwrap_or(0);
        plan.reserve_bytes += floor.saturating_sub(plan.activation_bytes);
        Ok(plan)
    }

    fn measure(&self, quant: Quant, caps: Caps) -> Result<MemoryPlan> {
        MemoryPlan::measure(self.spec, self.layers.clone(), &EngineOptions { quant, ..self.options.clone() }, caps)
    }
}

impl MemoryPlan {
    /// Plans a whole model, in the options' format, for a device with `caps`. It reads no weights.
    #[cfg(any(test, feature = "server"))]
    pub async fn for_model(checkpoint: &crate::Checkpoint, options: &EngineOptions, caps: Caps) -> Result<Self> {
        let spec = ModelSpec::with_options(checkpoint, options).await?;
        MemoryPlanner::new(&spec, 0..spec.model.layers.len(), options).plan(options.quant, caps)
    }

    fn measure(spec: &ModelSpec, layers: Range<usize>, options: &EngineOptions, caps: Caps) -> Result<Self> {
        let layout = spec.layout(options.quant)?;
        let all_experts = Partition { layers: layers.clone(), expert_bytes: u64::MAX };
        let [expert_bytes, _] = layout.expert_bytes(&spec.builder.weights, &all_experts);
        let model_context = spec.model.max_context as usize;
        let default_context = options.cache_tokens.unwrap_or(usize::MAX).min(model_context);
        let mut plan = Self {
            quant: options.quant,
            weight_bytes: spec.weight_bytes(&layout, options.quant, &layers)?,
            expert_bytes,
            activation_bytes: 0,
            reserve_bytes: DRIVER_RESERVE_BYTES,
            step_buffers: spec.step_buffer_shape(&layers, options.draft.is_some()),
            state: spec.state(&layers),
            layers,
            rank: spec.rank,
            kv_format: options.kv_format(),
            caps,
            max_sequences: options.max_sequences,
            min_context: options.context.unwrap_or(SMALLEST_DEFAULT_CONTEXT.min(default_context)),
            max_context: options.context.unwrap_or(default_context),
            model_context,
            cache_tokens: options.cache_tokens,
            snapshot_bytes: options.snapshot_bytes,
        };
        plan.activation_bytes = plan.record(spec, &layout, options, caps)?;
        Ok(plan)
    }

    /// Records the plans for the longest context that may be chosen, and returns the bytes of their activations.
    fn record(&self, spec: &ModelSpec, layout: &Layout, options: &EngineOptions, caps: Caps) -> Result<u64> {
        let context_pages = pages_of(self.max_context).min(self.bindable_context_pages()).max(1);
        let sequences = self.ring_limited_sequences(context_pages);
        let cache = CacheConfig { sequences, ..self.cache_for_one_context(context_pages) };
        let partition = Partition { layers: self.layers.clone(), expert_bytes: u64::MAX };
        activation_bytes(
            spec,
            layout,
            &spec.stage_config(options, partition, cache),
            !options.adapters.is_empty(),
            caps,
        )
    }

    /// The sizes with which all sequences share the pages of one context, and have the fewest recurrent states.
    pub(super) fn cache_for_one_context(&self, context_pages: u64) -> CacheConfig {
        let sequences = self.sequences();
        CacheConfig {
            context: tokens_of(context_pages),
            pages: context_pages as usize,
            sequences,
            states: fewest_states(sequences),
            outputs: self.step_buffers.max_outputs(self.caps, sequences),
            verify_rows: self.step_buffers.max_verify_rows(self.caps, sequences),
            initial: CacheSize::default(),
        }
    }

    /// The same plan for another number of sequences.
    pub fn with_sequences(&self, max_sequences: usize) -> Self {
        Self { max_sequences, ..self.clone() }
    }

    /// What the KV cache takes for each token, in the layers that have no sliding window.
    pub fn cache_bytes_per_token(&self) -> u64 {
        self.state.bytes_per_token(self.kv_format)
    }

    /// All that is neither weights nor paged KV cache, with a context of this length.
    pub fn scratch_bytes(&self, context: usize) -> u64 {
        self.fixed_scratch_bytes().saturating_add(self.per_sequence_bytes(pages_of(context)))
    }

    /// All that the engine needs if one sequence at a time is to fill a context of this length.
    pub fn total_bytes(&self, context: usize) -> u64 {
        self.fixed_bytes().saturating_add(self.cache_bytes(pages_of(context)))
    }

    /// The longest context with which the model loads within `budget` bytes and keeps all its weights on the device.
    /// It is 0 if there is none.
    pub fn longest_context(&self, budget: u64) -> usize {
        let Some(spare) = budget.checked_sub(self.fixed_bytes()) else { return 0 };
        let most = pages_of(self.model_context).min(self.bindable_context_pages());
        let pages = largest_that_fits(most, |pages| self.cache_bytes(pages) <= spare);
        tokens_of(pages).min(self.model_context)
    }

    /// Whether the model loads within `budget` bytes and keeps all its weights on the device: with the options' context
    /// if they give one, and else with the smallest default.
    pub fn fits(&self, budget: u64) -> bool {
        self.longest_context(budget) >= self.min_context
    }

    /// The number of sequences that the binding limit lets run at once, apart from their rings. Each needs a row of
    /// logits in every step, and its recurrent states.
    pub(super) fn sequences(&self) -> usize {
        let by_states = most_sequences(self.state.most_slots(self.caps.binding_bytes));
        let by_logits = self.step_buffers.max_outputs(self.caps, self.max_sequences) as u64;
        by_states.min(by_logits).clamp(1, self.max_sequences as u64) as usize
    }

    /// The number of sequences that can run at once with a context of so many pages. A layer's rings for all of them
    /// are one binding.
    pub(super) fn ring_limited_sequences(&self, context_pages: u64) -> usize {
        let by_rings = how_many_fit(self.caps.binding_bytes, self.largest_ring_bytes(context_pages));
        by_rings.clamp(1, self.sequences() as u64) as usize
    }

    /// All that does not depend on the length of the context.
    pub(super) fn fixed_bytes(&self) -> u64 {
        self.weight_bytes.saturating_add(self.fixed_scratch_bytes())
    }

    pub(super) fn fixed_scratch_bytes(&self) -> u64 {
        let sequences = self.sequences();
        let states = self.state.bytes_per_slot().saturating_mul(fewest_states(sequences) as u64);
        let buffers = step_buffer_bytes(self.step_buffers, self.caps, &self.cache_for_one_context(0));
        states.saturating_add(self.activation_bytes + buffers + self.reserve_bytes)
    }

    /// The KV cache of one context of so many pages, and what all sequences need for such a context.
    pub(super) fn cache_bytes(&self, context_pages: u64) -> u64 {
        context_pages.saturating_mul(self.page_bytes()).saturating_add(self.per_sequence_bytes(context_pages))
    }

    pub(super) fn page_bytes(&self) -> u64 {
        self.cache_bytes_per_token() * PAGE_TOKENS as u64
    }

    /// The sliding-window rings and the block tables of all sequences, which follow the length of the context.
    pub(super) fn per_sequence_bytes(&self, context_pages: u64) -> u64 {
        let rings: u64 = self.state.ring_bytes(self.kv_format, context_pages).sum();
        let tables = if self.step_buffers.has_drafter { 2 } else { 1 };
        let block_tables = tables * (1 + context_pages) * size_of::<u32>() as u64;
        (rings + block_tables).saturating_mul(self.sequences() as u64)
    }

    /// One sequence's ring in the layer where it is largest, or 0 if there are no rings.
    fn largest_ring_bytes(&self, context_pages: u64) -> u64 {
        self.state.ring_bytes(self.kv_format, context_pages).max().unwrap_or(0)
    }

    /// The most pages that the KV cache can have. A layer's keys are one binding, and so are its values.
    pub(super) fn bindable_pages(&self) -> u64 {
        self.state.most_pages(self.kv_format, self.caps.binding_bytes)
    }

    /// The pages of the longest context whose KV cache and rings can be bound.
    pub(super) fn bindable_context_pages(&self) -> u64 {
        let most = pages_of(self.model_context).min(self.bindable_pages());
        largest_that_fits(most, |pages| self.largest_ring_bytes(pages) <= self.caps.binding_bytes)
    }
}

pub(super) fn pages_of(tokens: usize) -> u64 {
    tokens.div_ceil(PAGE_TOKENS) as u64
}

pub(super) fn tokens_of(pages: u64) -> usize {
    (pages as usize).saturating_mul(PAGE_TOKENS)
}

/// How many things of `each` bytes fit in `bytes`. There is no limit to things that take nothing.
pub(super) fn how_many_fit(bytes: u64, each: u64) -> u64 {
    bytes.checked_div(each).unwrap_or(u64::MAX)
}

/// Finds the largest count up to `most` that fits, or else 0, by bisection. If one fits, so must all smaller ones.
pub(super) fn largest_that_fits(most: u64, fits: impl Fn(u64) -> bool) -> u64 {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = high - (high - low) / 2;
        if fits(middle) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    low
}
