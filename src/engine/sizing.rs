//! Shares the device's memory among weights, scratch and cache, before any of it is taken.

use super::EngineOptions;
use super::seats::SEAT_SLOTS;
use super::survey::Survey;
use crate::gpu::Gpu;
use crate::kernels::{MAX_ROWS, PAGE_TOKENS, Sampler};
use crate::layers::Capacity;
use crate::{Error, Quant, Result};

/// Of one step.
const LOGIT_BYTES: u64 = 64 << 20;
/// The products work on tiles of up to so many rows, which must all exist.
const OUTPUT_TILE: usize = 128;
/// What a cache of no stated size takes at most, where the budget is unknown or is the host's own memory.
const MODEST_CACHE_BYTES: u64 = 1 << 30;
/// Split attention, tables and the allocator's unused space.
const SMALL_SCRATCH_BYTES: u64 = 32 << 20;
/// Finding the oldest of more would slow the scheduler.
const MAX_EXTRA_SNAPSHOTS: u64 = 1024;
/// A context that nobody asked for must hold at least this.
pub const SMALLEST_DEFAULT_CONTEXT: usize = 256;

#[derive(Debug)]
pub struct Sizes {
    pub context: usize,
    pub pages: usize,
    pub seats: usize,
    /// 0 if the model has no fixed state.
    pub slots: usize,
    /// The most rows of one step that get logits.
    pub outputs: usize,
}

impl Sizes {
    pub fn capacity(&self) -> Capacity {
        let (seats, context_pages) = (self.seats as u64, self.context.div_ceil(PAGE_TOKENS) as u64);
        Capacity { pages: self.pages as u64, context_pages, seats, slots: self.slots as u64 }
    }
}

pub fn sizes(gpu: &Gpu, survey: &Survey, weight_bytes: u64, options: &EngineOptions) -> Result<Sizes> {
    let (state, precision, binding_bytes) = (&survey.blueprint.state, options.precision, gpu.caps().binding_bytes);
    let cache_tokens = options.cache_tokens.unwrap_or(u32::MAX as usize);
    let max_context = cache_tokens.min(survey.model.max_context as usize);
    let least_context = options.context.unwrap_or(SMALLEST_DEFAULT_CONTEXT.min(max_context));
    let wanted_context = options.context.unwrap_or(max_context);
    let [least_pages, wanted_pages] = [least_context, wanted_context].map(|it| it.div_ceil(PAGE_TOKENS) as u64);
    // What the cache takes if one sequence at a time can fill a context of so many pages.
    let page_bytes = state.bytes_per_token(precision) * PAGE_TOKENS as u64;
    let cache_bytes = |pages: u64| pages * page_bytes + ring_bytes(survey, options, pages);
    let pages_in = |bytes: u64| most_that_fit(wanted_pages, |pages| cache_bytes(pages) <= bytes);

    let scratch = scratch_bytes(survey, options);
    let needs = Needs { weight_bytes, scratch, cache: cache_bytes(least_pages), context: least_context };
    let mut spare = u64::MAX;
    if let Some(free) = gpu.free_bytes() {
        if needs.total() > free {
            let fitting_context = pages_in(free.saturating_sub(weight_bytes + scratch)) as usize * PAGE_TOKENS;
            return Err(needs.refusal(&gpu.summary().name, free, fitting_context, &survey.weight_bytes()));
        }
        // Other programs come and go, so a cache that grows unasked leaves some room.
        spare = (free - weight_bytes - scratch) / 10 * 9;
    }
    if gpu.free_bytes().is_none() || gpu.caps().software {
        spare = spare.min(MODEST_CACHE_BYTES);
    }
    // Snapshots get at most a quarter of what the smallest cache leaves.
    let snapshot_bytes = options.snapshot_bytes.min(spare.saturating_sub(needs.cache) / 4);
    let snapshots = snapshot_bytes.checked_div(state.bytes_per_slot()).unwrap_or(0).min(MAX_EXTRA_SNAPSHOTS);
    spare -= snapshots * state.bytes_per_slot();
    let largest_ring = |pages: u64| state.ring_bytes(precision, pages).max().unwrap_or(0);
    let bindable_pages = state.most_pages(precision, binding_bytes);
    let bindable_context =
        most_that_fit(wanted_pages.min(bindable_pages), |pages| largest_ring(pages) <= binding_bytes);
    if least_pages > bindable_context {
        return Err(Error::OutOfMemory(format!(
            "{} can bind a layer's cache for {} tokens, not {least_context}; give a smaller --context",
            gpu.summary().name,
            bindable_context * PAGE_TOKENS as u64,
        )));
    }
    let context_pages = pages_in(spare).min(bindable_context).max(least_pages);

    // Sequences for which the fixed state or the rings cannot be bound wait their turn.
    let bindable_rings = binding_bytes.checked_div(largest_ring(context_pages)).unwrap_or(u64::MAX);
    let bindable_seats = (state.most_slots(binding_bytes) / SEAT_SLOTS as u64).min(bindable_rings);
    let seats = bindable_seats.clamp(1, options.max_sequences as u64);
    let spare = spare.saturating_sub(ring_bytes(survey, options, context_pages));
    let spare_pages = spare.checked_div(page_bytes).unwrap_or(u64::MAX);
    let spare_pages = spare_pages.min(cache_tokens.div_ceil(PAGE_TOKENS) as u64);
    let seat_slots = seats * SEAT_SLOTS as u64;
    let slots = (seat_slots + snapshots).min(state.most_slots(binding_bytes)).max(seat_slots);
    Ok(Sizes {
        context: wanted_context.min(context_pages as usize * PAGE_TOKENS),
        pages: (context_pages * seats).min(spare_pages).min(bindable_pages).max(context_pages) as usize,
        seats: seats as usize,
        slots: if state.bytes_per_slot() > 0 { slots as usize } else { 0 },
        outputs: outputs(survey, binding_bytes),
    })
}

/// The largest count up to `most` that fits, or else 0. If one fits, so must all that are smaller.
fn most_that_fit(most: u64, fits: impl Fn(u64) -> bool) -> u64 {
    let bits = (0..u64::BITS).rev().map(|bit| 1 << bit);
    bits.fold(0, |found, bit| if found + bit <= most && fits(found + bit) { found + bit } else { found })
}

/// The cache of the layers with windows, for all sequences.
pub fn ring_bytes(survey: &Survey, options: &EngineOptions, context_pages: u64) -> u64 {
    survey.blueprint.state.ring_bytes(options.precision, context_pages).sum::<u64>() * options.max_sequences as u64
}

/// A whole number of tiles; or, for a huge vocabulary, only as many rows as the few-row products take.
fn outputs(survey: &Survey, binding_bytes: u64) -> usize {
    let rows_in = |bytes: u64| (bytes / (4 * u64::from(survey.model.ends.vocabulary))) as usize;
    if rows_in(binding_bytes) <= OUTPUT_TILE {
        return crate::kernels::Bucket::MOST_FEW as usize;
    }
    (rows_in(LOGIT_BYTES.min(binding_bytes)) / OUTPUT_TILE * OUTPUT_TILE).clamp(OUTPUT_TILE, MAX_ROWS)
}

/// All but the weights and the cache.
pub fn scratch_bytes(survey: &Survey, options: &EngineOptions) -> u64 {
    let (blueprint, vocabulary) = (&survey.blueprint, survey.model.ends.vocabulary);
    let seats = options.max_sequences as u64;
    // Adapters need a second tensor for some products.
    let activations =
        blueprint.scratch_bytes(vocabulary, options.precision) << usize::from(!options.adapters.is_empty());
    let sampling = (4 * outputs(survey, u64::MAX) as u64 + Sampler::TOKEN_BYTES * seats) * u64::from(vocabulary);
    let fixed_state = blueprint.state.bytes_per_slot() * SEAT_SLOTS as u64 * seats;
    activations + sampling + fixed_state + SMALL_SCRATCH_BYTES
}

struct Needs {
    weight_bytes: u64,
    scratch: u64,
    cache: u64,
    context: usize,
}

impl Needs {
    fn total(&self) -> u64 {
        self.weight_bytes + self.scratch + self.cache
    }

    fn refusal(&self, device: &str, free: u64, fitting_context: usize, formats: &[(Quant, u64)]) -> Error {
        let with = |weight_bytes: u64| Self { weight_bytes, ..*self }.total();
        let mut advice = Vec::new();
        if let Some((quant, bytes)) = formats.iter().find(|(_, bytes)| with(*bytes) <= free) {
            advice.push(format!("--quant {quant} would fit, with {}", size(with(*bytes))));
        }
        if fitting_context > 0 {
            advice.push(format!("--context {fitting_context} would fit"));
        }
        if let (true, Some((quant, bytes))) = (advice.is_empty(), formats.last()) {
            advice.push(format!("no --quant would fit, as even {quant} needs {}", size(with(*bytes))));
        }
        Error::OutOfMemory(format!(
            "the model needs {} (weights {}, cache {} for {} tokens, scratch {}) and {device} has {}; {}",
            size(self.total()),
            size(self.weight_bytes),
            size(self.cache),
            self.context,
            size(self.scratch),
            size(free),
            advice.join("; "),
        ))
    }
}

fn size(bytes: u64) -> String {
    if bytes < 1_000_000_000 {
        format!("{:.1} MB", bytes as f64 / 1e6)
    } else {
        format!("{:.2} GB", bytes as f64 / 1e9)
    }
}
