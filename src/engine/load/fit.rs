//! Shares a device's memory budget among the weights, the KV cache and snapshots, or says why that cannot be done.

use super::device::DeviceMemory;
use super::memory_plan::{MemoryPlan, how_many_fit, largest_that_fits, pages_of, tokens_of};
use crate::engine::cache::{CacheConfig, CacheSize, STATES_PER_SEQUENCE, fewest_states};
use crate::engine::runner::name_part;
use crate::error::{Alternatives, DoesNotFit};
use crate::weights::Partition;

/// A cache of no stated size takes at most this, where the budget is unknown or is the host's own memory.
const MODEST_CACHE_BYTES: u64 = 1 << 30;
/// A cache leaves this for the windows of a desktop on the same GPU.
const DISPLAY_BYTES: u64 = 1 << 30;
/// More snapshots than this are of little use, however small they are.
const MAX_EXTRA_SNAPSHOTS: u64 = 1024;
/// Where experts have to make way for it, a context that nobody asked for is no longer than this.
const CONTEXT_BESIDE_HOST_EXPERTS: usize = 8192;

/// The KV cache starts with at most so many bytes and tokens. A usual first request then need not wait for it to grow.
const INITIAL_CACHE_BYTES: u64 = 256 << 20;
const INITIAL_CACHE_TOKENS: usize = 4096;
/// The cache starts with at most so many sequence slots, and with fewer if their state would take more than so much.
const INITIAL_SLOTS: u64 = 16;
const INITIAL_SLOT_BYTES: u64 = 64 << 20;
/// Growing stalls all replies. So a large GPU starts with those sizes once for every so many bytes that its cache may
/// take, up to four times.
const BYTES_PER_INITIAL_CACHE: u64 = 16 << 30;

/// What one device may allocate.
pub(super) struct Allocation {
    pub partition: Partition,
    pub cache: CacheConfig,
}

impl MemoryPlan {
    /// The context that the engine chooses within `budget` bytes if it is given none, with all weights on the device.
    /// It is 0 if the model does not fit so.
    #[cfg(any(test, feature = "server", feature = "desktop", feature = "web"))]
    pub fn default_context(&self, budget: u64) -> usize {
        if !self.fits(budget) {
            return 0;
        }
        self.cache_config(self.growth_allowance(budget)).context
    }

    /// The most sequences, up to the options' number, that a server should run within `budget`.
    ///
    /// Their state may take half of the memory that one sequence leaves or, if the weights do not all fit, a tenth of the
    /// budget. Beyond a modest batch, they must not shorten the context either.
    #[cfg(feature = "server")]
    pub fn affordable_sequences(&self, budget: u64) -> usize {
        const MODEST_BATCH: usize = 16;
        let alone = self.with_sequences(1);
        let allowance = match budget.checked_sub(alone.total_bytes(self.min_context)) {
            Some(left) => left / 2,
            None => budget / 10,
        };
        let limit = alone.scratch_bytes(self.max_context).saturating_add(allowance);
        // A sixteenth of the context is little to give for many more sequences.
        let least_context = self.with_sequences(MODEST_BATCH).default_context(budget) / 16 * 15;
        let is_affordable = |sequences: usize| {
            let plan = self.with_sequences(sequences);
            let keeps_context = sequences <= MODEST_BATCH || plan.default_context(budget) >= least_context.max(1);
            keeps_context && plan.scratch_bytes(self.max_context) <= limit
        };
        let mut sequences = self.max_sequences;
        while !is_affordable(sequences) {
            sequences /= 2;
        }
        sequences
    }

    /// Chooses the sizes to allocate. Experts go to host memory only if the weights would leave no room for the
    /// shortest acceptable context. A refusal does not yet name another weight format.
    pub(super) fn fit(&self, device: &DeviceMemory) -> Result<Allocation, Box<DoesNotFit>> {
        let mut partition = Partition { layers: self.layers.clone(), expert_bytes: u64::MAX };
        let mut cache_allowance = MODEST_CACHE_BYTES;
        if let Some(budget) = device.free_bytes {
            cache_allowance = self.growth_allowance(budget);
            if self.total_bytes(self.min_context) > budget {
                let movable = self.expert_bytes.min(device.host_bytes);
                if self.total_bytes(self.min_context) - movable > budget {
                    return Err(self.over_budget(device, budget, movable));
                }
                // The cache and the experts that stay on the device share what all else leaves.
                let left = budget - (self.fixed_bytes() - movable);
                let wanted = self.cache_bytes(pages_of(self.max_context.min(CONTEXT_BESIDE_HOST_EXPERTS)));
                cache_allowance = wanted.min(left / 2).max(self.cache_bytes(pages_of(self.min_context)));
                // A little is left for what the driver itself takes.
                partition.expert_bytes = self.expert_bytes - movable + (left - cache_allowance) / 32 * 31;
            }
        }
        if pages_of(self.min_context) > self.bindable_context_pages() {
            return Err(self.over_binding_limit(device));
        }
        Ok(Allocation { partition, cache: self.cache_config(cache_allowance) })
    }

    /// What the cache may grow to within `budget`. Other programs come and go, so it leaves them a tenth of the rest,
    /// and more to a desktop: Windows pages an overfull GPU out, which is very slow.
    ///
    /// Unified memory is the user's RAM, of which the driver offers a fixed share whatever else runs. There, a cache
    /// of no stated size takes a quarter of the rest, or a modest size if that is more.
    fn growth_allowance(&self, budget: u64) -> u64 {
        let rest = budget.saturating_sub(self.fixed_bytes());
        let for_display = if self.caps.has_display { DISPLAY_BYTES.min(rest / 2) } else { 0 };
        let most = (rest / 10 * 9).min(rest - for_display);
        if self.caps.unified_memory && self.cache_tokens.is_none() {
            return most.min(MODEST_CACHE_BYTES.max(rest / 4));
        }
        most
    }

    /// Sizes the cache and the snapshots to `allowance` bytes. The shortest acceptable context may take more.
    fn cache_config(&self, allowance: u64) -> CacheConfig {
        let allowance = if self.caps.software { allowance.min(MODEST_CACHE_BYTES) } else { allowance };
        let binding_bytes = self.caps.binding_bytes;
        let min_pages = pages_of(self.min_context);

        // Snapshots get at most a quarter of what the smallest cache leaves.
        let state_bytes = self.state.bytes_per_slot();
        let snapshot_bytes = self.snapshot_bytes.min(allowance.saturating_sub(self.cache_bytes(min_pages)) / 4);
        let snapshots = how_many_fit(snapshot_bytes, state_bytes).min(MAX_EXTRA_SNAPSHOTS);
        let allowance = allowance - snapshots * state_bytes;

        let max_pages = pages_of(self.max_context).min(self.bindable_context_pages());
        let context_pages = largest_that_fits(max_pages, |pages| self.cache_bytes(pages) <= allowance).max(min_pages);

        let sequences = self.ring_limited_sequences(context_pages) as u64;
        let affordable_pages =
            how_many_fit(allowance.saturating_sub(self.per_sequence_bytes(context_pages)), self.page_bytes());
        let allowed_pages = self.cache_tokens.map_or(u64::MAX, pages_of).min(self.bindable_pages());
        let pages = (context_pages * sequences).min(affordable_pages).min(allowed_pages).max(context_pages);
        // Each sequence writes to a page of its own.
        let sequences = sequences.min(pages);

        let own_states = fewest_states(sequences as usize) as u64;
        CacheConfig {
            context: self.max_context.min(tokens_of(context_pages)),
            pages: pages as usize,
            sequences: sequences as usize,
            states: (own_states + snapshots).min(self.state.most_slots(binding_bytes)).max(own_states) as usize,
            initial: self.initial_size(allowance, context_pages, pages, sequences),
            ..self.cache_for_one_context(context_pages)
        }
    }

    /// The size that a cache starts with if it may grow to `allowance` bytes, and to so many `pages` and `sequences`.
    fn initial_size(&self, allowance: u64, context_pages: u64, pages: u64, sequences: u64) -> CacheSize {
        let scale = (allowance / BYTES_PER_INITIAL_CACHE).clamp(1, 4);
        let rings = self.per_sequence_bytes(context_pages) / self.sequences() as u64;
        let slot_bytes = rings + STATES_PER_SEQUENCE as u64 * self.state.bytes_per_slot();
        let most_slots = sequences.min(scale * INITIAL_SLOTS);
        let slots = how_many_fit(scale * INITIAL_SLOT_BYTES, slot_bytes).clamp(1, most_slots) as usize;
        let most_pages = pages.min(scale * pages_of(INITIAL_CACHE_TOKENS));
        let pages = how_many_fit(scale * INITIAL_CACHE_BYTES, self.page_bytes()).clamp(1, most_pages) as usize;
        CacheSize { slots, states: fewest_states(slots), table_rows: 1, pages }
    }

    /// `movable` is the bytes of experts that host memory could take.
    fn over_budget(&self, device: &DeviceMemory, budget: u64, movable: u64) -> Box<DoesNotFit> {
        let needed = self.total_bytes(self.min_context) - movable;
        let subject = match (self.rank.is_alone(), name_part(&self.layers, self.rank)) {
            (true, _) if self.layers.start == 0 && self.step_buffers.samples => "the model needs".into(),
            (true, layers) => format!("{layers} need"),
            (false, shard) => format!("{shard} needs"),
        };
        let moved =
            if movable > 0 { format!(" even with {} of experts in host memory", size(movable)) } else { String::new() };
        let message = format!(
            "{subject} {}{moved} (weights {}, cache {} for {} tokens, scratch {}) and {} has {}",
            size(needed),
            size(self.weight_bytes - movable),
            size(self.cache_bytes(pages_of(self.min_context))),
            self.min_context,
            size(self.fixed_scratch_bytes()),
            device.name,
            size(budget),
        );
        let with_host = budget.saturating_add(movable);
        let fits_with = |sequences: u64| self.with_sequences(sequences as usize).fits(with_host);
        let alternatives = Alternatives {
            context: Some(self.longest_context(with_host)).filter(|context| *context > 0),
            max_sequences: Some(largest_that_fits(self.max_sequences as u64, fits_with) as usize).filter(|it| *it > 0),
            ..Alternatives::default()
        };
        Box::new(DoesNotFit { needed, available: budget, alternatives, message })
    }

    fn over_binding_limit(&self, device: &DeviceMemory) -> Box<DoesNotFit> {
        let longest = tokens_of(self.bindable_context_pages());
        Box::new(DoesNotFit {
            needed: self.cache_bytes(pages_of(self.min_context)),
            available: self.cache_bytes(self.bindable_context_pages()),
            alternatives: Alternatives { context: (longest > 0).then_some(longest), ..Alternatives::default() },
            message: format!("{} can bind a layer's cache for {longest} tokens, not {}", device.name, self.min_context),
        })
    }
}

/// Writes a number of bytes for a message. It rounds up, so that a budget of the stated size is enough.
pub fn size(bytes: u64) -> String {
    if bytes < 1_000_000_000 {
        format!("{:.1} MB", bytes.div_ceil(100_000) as f64 / 1e1)
    } else {
        format!("{:.2} GB", bytes.div_ceil(10_000_000) as f64 / 1e2)
    }
}
