//! Shares one device's memory among weights, scratch and cache, before any of it is taken.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::cache::STATES_PER_SEQUENCE;
use super::placement::Room;
use super::survey::Survey;
use super::{CacheManager, EngineOptions, PrefixCache, SlidingWindowCache, StatePool};
use crate::kernels::{BLOCK, Bucket, MAX_ROUND_ROWS, MAX_ROWS, PAGE_TOKENS, Sampler};
use crate::layers::{Blueprint, Capacity, StateSpec};
use crate::weights::Share;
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
/// Where experts have to make way for it, it is no longer than this.
const CONTEXT_BESIDE_HOST_EXPERTS: usize = 8192;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sizes {
    pub context: usize,
    pub pages: usize,
    pub seats: usize,
    /// Of fixed state, if the model has any.
    pub slots: usize,
    /// The most rows of one step that get logits.
    pub outputs: usize,
}

impl Sizes {
    /// What both devices can hold.
    pub fn common(self, other: Self) -> Self {
        Self {
            context: self.context.min(other.context),
            pages: self.pages.min(other.pages),
            seats: self.seats.min(other.seats),
            slots: self.slots.min(other.slots),
            outputs: self.outputs.min(other.outputs),
        }
    }

    /// The books of a cache of this size.
    pub(super) fn seats(&self, state: &StateSpec) -> CacheManager {
        let slots = (state.bytes_per_slot() > 0).then(|| StatePool::new(self.slots));
        let rings = state.shortest_ring().map(|shortest| SlidingWindowCache::new(self.seats, shortest, self.context));
        CacheManager::new(self.seats, PrefixCache::new(self.pages), slots, rings)
    }

    pub fn capacity(&self) -> Capacity {
        Capacity {
            pages: self.pages as u64,
            context_pages: pages_of(self.context),
            seats: self.seats as u64,
            slots: self.slots as u64,
        }
    }
}

/// What some layers need. The last ones come with the head and the draft.
pub(super) struct Demand<'a> {
    survey: &'a Survey,
    options: &'a EngineOptions,
    layers: Range<usize>,
    pub state: StateSpec,
    weight_bytes: u64,
    least_context: usize,
    wanted_context: usize,
}

impl<'a> Demand<'a> {
    pub fn new(survey: &'a Survey, layers: Range<usize>, options: &'a EngineOptions) -> Result<Self> {
        let max_context = options.cache_tokens.unwrap_or(usize::MAX).min(survey.model.max_context as usize);
        Ok(Self {
            survey,
            options,
            state: survey.state(&layers),
            weight_bytes: survey.bytes(options.quant, &layers)?,
            least_context: options.context.unwrap_or(SMALLEST_DEFAULT_CONTEXT.min(max_context)),
            wanted_context: options.context.unwrap_or(max_context),
            layers,
        })
    }

    /// Experts go to host memory only if the weights would leave no room for the least context.
    pub fn fit(&self, room: &Room) -> Result<(Share, Sizes)> {
        let mut share = Share { layers: self.layers.clone(), expert_bytes: u64::MAX };
        let Some(free) = room.free_bytes else { return Ok((share, self.sizes(room, MODEST_CACHE_BYTES)?)) };
        let (fixed, least_cache) =
            (self.weight_bytes + self.scratch_bytes(), self.cache_bytes(pages_of(self.least_context)));
        // Other programs come and go, so a cache that grows unasked leaves some room.
        let mut spare = free.saturating_sub(fixed) / 10 * 9;
        if fixed + least_cache > free {
            let [experts, _] =
                self.survey.layout(self.options.quant)?.expert_bytes(&self.survey.blueprint.weights, &share);
            let movable = experts.min(room.host_bytes);
            let left = (free + movable).checked_sub(fixed).filter(|left| *left >= least_cache);
            let left = left.ok_or_else(|| self.refusal(room, free, movable))?;
            let context = self.wanted_context.min(CONTEXT_BESIDE_HOST_EXPERTS);
            spare = self.cache_bytes(pages_of(context)).min(left / 2).max(least_cache);
            // A little is left for what the driver itself takes.
            share.expert_bytes = experts - movable + (left - spare) / 32 * 31;
        }
        Ok((share, self.sizes(room, if room.software { spare.min(MODEST_CACHE_BYTES) } else { spare })?))
    }

    /// All but the weights and the cache.
    pub fn scratch_bytes(&self) -> u64 {
        let (survey, options) = (self.survey, self.options);
        let (vocabulary, seats) = (survey.model.ends.vocabulary, options.max_sequences);
        let of_blueprint =
            |(blueprint, layers): (&Blueprint, _)| blueprint.scratch_bytes(vocabulary, options.precision, &layers);
        // Adapters need a second tensor for some products.
        let activations =
            survey.blueprints(&self.layers).map(of_blueprint).sum::<u64>() << usize::from(!options.adapters.is_empty());
        let draft_rows = if survey.draft.is_some() { 2 * MAX_ROUND_ROWS } else { 0 };
        let logit_rows = self.outputs(u64::MAX) + draft_rows + Sampler::slots(seats, options.draft.is_some()) - seats;
        let sampling = (4 * logit_rows as u64 + Sampler::TOKEN_BYTES * seats as u64) * u64::from(vocabulary);
        let sampling = if survey.has_head(&self.layers) { sampling } else { 0 };
        // The inputs that a round keeps for winding back are smaller than one more slot.
        let slots = STATES_PER_SEQUENCE * seats + usize::from(options.draft.is_some());
        activations + sampling + self.state.bytes_per_slot() * slots as u64 + SMALL_SCRATCH_BYTES
    }

    /// The cache of the layers with windows, for all sequences.
    pub fn ring_bytes(&self, context_pages: u64) -> u64 {
        self.state.ring_bytes(self.options.precision, context_pages).sum::<u64>() * self.options.max_sequences as u64
    }

    fn page_bytes(&self) -> u64 {
        self.state.bytes_per_token(self.options.precision) * PAGE_TOKENS as u64
    }

    /// If one sequence at a time can fill a context of so many pages.
    fn cache_bytes(&self, pages: u64) -> u64 {
        pages * self.page_bytes() + self.ring_bytes(pages)
    }

    fn pages_within(&self, bytes: u64) -> u64 {
        most_that_fit(pages_of(self.wanted_context), |pages| self.cache_bytes(pages) <= bytes)
    }

    /// `spare` is what the cache and the snapshots may take, beyond which they take only the least context.
    fn sizes(&self, room: &Room, mut spare: u64) -> Result<Sizes> {
        let (state, options, binding_bytes) = (&self.state, self.options, room.binding_bytes);
        let least_pages = pages_of(self.least_context);
        // Snapshots get at most a quarter of what the smallest cache leaves.
        let snapshot_bytes = options.snapshot_bytes.min(spare.saturating_sub(self.cache_bytes(least_pages)) / 4);
        let snapshots = snapshot_bytes.checked_div(state.bytes_per_slot()).unwrap_or(u64::MAX).min(MAX_EXTRA_SNAPSHOTS);
        spare -= snapshots * state.bytes_per_slot();
        let largest_ring = |pages: u64| state.ring_bytes(options.precision, pages).max().unwrap_or(0);
        let bindable_pages = state.most_pages(options.precision, binding_bytes);
        let bindable_context = most_that_fit(pages_of(self.wanted_context).min(bindable_pages), |pages| {
            largest_ring(pages) <= binding_bytes
        });
        if least_pages > bindable_context {
            return Err(Error::OutOfMemory(format!(
                "{} can bind a layer's cache for {} tokens, not {}; give a smaller --context",
                room.name,
                bindable_context * PAGE_TOKENS as u64,
                self.least_context,
            )));
        }
        let context_pages = self.pages_within(spare).min(bindable_context).max(least_pages);

        // Sequences for which the fixed state or the rings cannot be bound wait their turn.
        let bindable_rings = binding_bytes.checked_div(largest_ring(context_pages)).unwrap_or(u64::MAX);
        let bindable_seats = (state.most_slots(binding_bytes) / STATES_PER_SEQUENCE as u64).min(bindable_rings);
        // Each sequence needs a row of logits in every step, and the sampler keeps several rows of that size for it.
        let outputs = self.outputs(binding_bytes);
        let seats = bindable_seats.min(outputs as u64).clamp(1, options.max_sequences as u64);
        let spare = spare.saturating_sub(self.ring_bytes(context_pages));
        let spare_pages = spare.checked_div(self.page_bytes()).unwrap_or(u64::MAX);
        let spare_pages = spare_pages.min(options.cache_tokens.map_or(u64::MAX, pages_of));
        let pages = (context_pages * seats).min(spare_pages).min(bindable_pages).max(context_pages);
        // Each sequence writes to a page of its own.
        let seats = seats.min(pages);
        let seat_slots = seats * STATES_PER_SEQUENCE as u64;
        Ok(Sizes {
            context: self.wanted_context.min(context_pages as usize * PAGE_TOKENS),
            pages: pages as usize,
            seats: seats as usize,
            slots: (seat_slots + snapshots).min(state.most_slots(binding_bytes)).max(seat_slots) as usize,
            outputs,
        })
    }

    /// A whole number of tiles; or, for a huge vocabulary, only as many rows as the few-row products take.
    fn outputs(&self, binding_bytes: u64) -> usize {
        let row_bytes = 4 * u64::from(self.survey.model.ends.vocabulary.next_multiple_of(BLOCK));
        let rows_in = |bytes: u64| (bytes / row_bytes) as usize;
        if rows_in(binding_bytes) <= OUTPUT_TILE {
            return Bucket::MOST_FEW as usize;
        }
        (rows_in(LOGIT_BYTES.min(binding_bytes)) / OUTPUT_TILE * OUTPUT_TILE).clamp(OUTPUT_TILE, MAX_ROWS)
    }

    /// `movable` is what host memory could take of the experts.
    fn refusal(&self, room: &Room, free: u64, movable: u64) -> Error {
        let (scratch, cache) = (self.scratch_bytes(), self.cache_bytes(pages_of(self.least_context)));
        let need = |quant| Some((quant, self.survey.bytes(quant, &self.layers).ok()? + scratch + cache));
        let formats: Vec<(Quant, u64)> = Quant::ALL.into_iter().filter_map(need).collect();
        let total = self.weight_bytes + scratch + cache;
        let mut advice = Vec::new();
        if let Some((quant, bytes)) = formats.iter().find(|(_, bytes)| *bytes <= free) {
            advice.push(format!("--quant {quant} would fit, with {}", size(*bytes)));
        }
        let fitting_context = self.pages_within((free + movable).saturating_sub(self.weight_bytes + scratch));
        if fitting_context > 0 {
            advice.push(format!("--context {} would fit", fitting_context as usize * PAGE_TOKENS));
        }
        if let (true, Some((quant, bytes))) = (advice.is_empty(), formats.last()) {
            advice.push(format!("no --quant would fit, as even {quant} needs {}", size(*bytes)));
        }
        let what = match &self.layers {
            layers if layers.len() == self.survey.model.layers.len() => "the model needs".into(),
            layers => format!("layers {} to {} need", layers.start, layers.end - 1),
        };
        let moved =
            if movable > 0 { format!(" even with {} of experts in host memory", size(movable)) } else { String::new() };
        Error::OutOfMemory(format!(
            "{what} {}{moved} (weights {}, cache {} for {} tokens, scratch {}) and {} has {}; {}",
            size(total - movable),
            size(self.weight_bytes - movable),
            size(cache),
            self.least_context,
            size(scratch),
            room.name,
            size(free),
            advice.join("; "),
        ))
    }
}

pub(super) fn pages_of(tokens: usize) -> u64 {
    tokens.div_ceil(PAGE_TOKENS) as u64
}

/// The largest count up to `most` that fits, or else 0. If one fits, so must all that are smaller.
fn most_that_fit(most: u64, fits: impl Fn(u64) -> bool) -> u64 {
    let bits = (0..u64::BITS).rev().map(|bit| 1 << bit);
    bits.fold(0, |found, bit| if found + bit <= most && fits(found + bit) { found + bit } else { found })
}

/// Rounded up, so that a budget of this size is enough.
pub(super) fn size(bytes: u64) -> String {
    if bytes < 1_000_000_000 {
        format!("{:.1} MB", bytes.div_ceil(100_000) as f64 / 1e1)
    } else {
        format!("{:.2} GB", bytes.div_ceil(10_000_000) as f64 / 1e2)
    }
}
