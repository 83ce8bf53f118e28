//! When the cache grows, by how much, and what happens if it cannot.
//!
//! Before each step the scheduler may ask for a [`Resize`], and is told whether the devices could make it. A part grows
//! when the running or waiting sequences need more of it, or when it would otherwise evict a prefix that was used
//! lately. It at least doubles, since all of it has to be copied each time.
//!
//! After a failure, smaller steps are tried. Then that part stays as it is until the engine
//! [resumes](Scheduler::resume_growth) growth, and the scheduler makes do as it does at the limit: it evicts, lets
//! requests wait, and preempts. If not even one sequence can run, it asks for just what that one needs. If that
//! fails too, it drops the whole cache and asks again, because a cache that keeps nothing needs no room for a copy.

use std::collections::HashSet;

use super::Scheduler;
use crate::engine::cache::{CacheConfig, CacheSize, Part, Resize, STATES_PER_SEQUENCE, fewest_states};
use crate::engine::sequence::{RunningSequence, Sequence};
use crate::kernels::{MAX_VERIFY_ROWS, PAGE_TOKENS};

/// Each try at growing a part asks for half as much more as the one before.
const TRIES: usize = 4;
/// Rings and snapshots are kept for so many conversations, even if those never run at the same time.
const KEPT_CONVERSATIONS: usize = 8;
/// A growth is prepared once the running sequences have fewer pages left than this, each.
const LOOKAHEAD_PAGES: usize = 12;

/// Why the scheduler has asked for a resize.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    Grow(Part),
    /// Makes room for the first waiting sequence, while nothing runs.
    Unblock,
    /// Drops the cache, or takes back what a failed resize has left of its larger buffers. It cannot fail.
    Shrink,
}

/// What to try next while nothing can run. Each try with a `reserve` asks for twice the pages that the first waiting
/// sequence needs, since that would otherwise be blocked again at its next page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Unblocking {
    /// Grows the cache as it is.
    Grow {
        reserve: bool,
    },
    Drop,
    /// Allocates a cache in the place of the dropped one.
    Allocate {
        reserve: bool,
    },
    Nothing,
}

impl Default for Unblocking {
    fn default() -> Self {
        Self::Grow { reserve: true }
    }
}

impl Unblocking {
    fn next(self) -> Self {
        match self {
            Self::Grow { reserve: true } => Self::Grow { reserve: false },
            Self::Grow { reserve: false } => Self::Drop,
            Self::Drop => Self::Allocate { reserve: true },
            Self::Allocate { reserve: true } => Self::Allocate { reserve: false },
            Self::Allocate { reserve: false } | Self::Nothing => Self::Nothing,
        }
    }
}

#[derive(Default)]
pub struct Growth {
    pub initial: CacheSize,
    pub limit: CacheSize,
    /// The failed tries at growing each part since growth was last resumed.
    failures: CacheSize,
    /// The pages that admission has found missing.
    missing_pages: usize,
    /// Whether the last call of `schedule` found that requests wait and none can run.
    pub is_blocked: bool,
    unblocking: Unblocking,
    /// Whether a failure may have left some buffers larger than the cache.
    has_leftovers: bool,
    /// Whether the cache is to be given back.
    pub is_releasing: bool,
    /// The resize that the devices are making.
    pending: Option<(Resize, Purpose)>,
    pub resizes: u64,
}

impl Growth {
    pub fn new(config: &CacheConfig) -> Self {
        Self { initial: config.initial, limit: config.limit(), ..Self::default() }
    }
}

impl Scheduler {
    /// Returns a change that the cache's size should get before the next step. No step may be scheduled until
    /// [`resized`](Self::resized) has been called.
    pub fn next_resize(&mut self) -> Option<Resize> {
        if self.awaits_verify_step {
            return None;
        }
        let (size, purpose) = self.choose_resize()?;
        let resize = Resize { size, is_essential: purpose == Purpose::Unblock };
        self.growth.pending = Some((resize, purpose));
        self.growth.is_blocked = false;
        Some(resize)
    }

    /// Learns whether all devices have made the last resize.
    pub fn resized(&mut self, has_succeeded: bool) {
        let growth = &mut self.growth;
        let Some((Resize { size, .. }, purpose)) = growth.pending.take() else { return };
        let is_made = has_succeeded || purpose == Purpose::Shrink;
        growth.has_leftovers = !is_made;
        match purpose {
            Purpose::Grow(part) if !has_succeeded => growth.failures[part] += 1,
            // What was left after a failure is not worth another copy at once.
            Purpose::Grow(part) if growth.failures[part] > 0 => growth.failures[part] = TRIES,
            Purpose::Unblock if has_succeeded => growth.unblocking = Unblocking::default(),
            Purpose::Unblock => growth.unblocking = growth.unblocking.next(),
            Purpose::Grow(_) | Purpose::Shrink => {}
        }
        if is_made && size != self.cache.size() {
            growth.resizes += 1;
            if size.pages != self.cache.size().pages {
                growth.missing_pages = 0;
            }
            self.cache.resize(size);
            if let Some(speculator) = &mut self.speculator {
                speculator.resize(size);
            }
        }
    }

    /// The size that the cache is about to grow to, if several sequences run and will soon have filled its pages.
    pub fn expected_size(&self) -> Option<CacheSize> {
        let size = self.cache.size();
        let soon_wanted = (LOOKAHEAD_PAGES * self.running.len()).min(size.pages / 2);
        let is_filling = self.running.len() > 1 && self.cache.prefix_cache.shortfall(soon_wanted, &[]) > 0;
        let may_double = self.may_grow(Part::Pages) && self.growth.failures.pages == 0;
        (may_double && is_filling).then(|| CacheSize { pages: self.growth.limit.pages.min(2 * size.pages), ..size })
    }

    /// Whether something has failed that would be tried again after [`resume_growth`](Self::resume_growth).
    pub fn has_failed_to_grow(&self) -> bool {
        !self.growth.failures.is_zero() || self.growth.unblocking != Unblocking::default()
    }

    /// Forgets the failures, since memory may have become free.
    pub fn resume_growth(&mut self) {
        self.growth.failures = CacheSize::default();
        self.growth.unblocking = Unblocking::default();
    }

    /// Whether requests wait, none runs, and nothing is left to try until growth is resumed.
    pub fn is_out_of_memory(&self) -> bool {
        self.growth.is_blocked && self.growth.unblocking == Unblocking::Nothing
    }

    /// Has the cache return to its initial size, if it has grown and no request is under way. That empties it.
    pub fn release_cache(&mut self) {
        let has_grown = Part::ALL.into_iter().any(|part| self.cache.size()[part] > self.growth.initial[part]);
        self.growth.is_releasing = has_grown && self.is_idle() && self.growth.pending.is_none();
    }

    /// From now on, the cache does not grow for the sake of pages that nothing has used since the last call.
    pub fn age_cache(&mut self) {
        self.cache.prefix_cache.age();
    }

    /// Whether the waiting sequence at `index` should wait for more pages, which are then asked for.
    pub(super) fn asks_for_pages(&mut self, index: usize) -> bool {
        if !self.may_grow(Part::Pages) {
            return false;
        }
        let new_pages = |sequence: &Sequence, shared: &[u32]| {
            sequence.runnable_length().div_ceil(PAGE_TOKENS).saturating_sub(shared.len())
        };
        let first = &self.waiting[index];
        let shared = self.cache.shared_pages(first.cache_query());
        let mut missing = self.cache.prefix_cache.shortfall(new_pages(first, &shared), &shared);
        if missing == 0 {
            return false;
        }
        // One growth serves a whole burst of requests. Those that start alike will share pages, and count once.
        let mut starts = HashSet::new();
        let admissible = self.waiting.iter().skip(index).take(self.cache.free_slot_count());
        let distinct =
            admissible.filter(|it| starts.insert((it.namespace, &it.tokens[..PAGE_TOKENS.min(it.tokens.len())])));
        for sequence in distinct.skip(1) {
            missing += new_pages(sequence, &self.cache.shared_pages(sequence.cache_query()));
        }
        self.growth.missing_pages = missing;
        true
    }

    fn may_grow(&self, part: Part) -> bool {
        self.cache.size()[part] < self.growth.limit[part] && self.growth.failures[part] < TRIES
    }

    fn choose_resize(&mut self) -> Option<(CacheSize, Purpose)> {
        let size = self.cache.size();
        if std::mem::take(&mut self.growth.is_releasing) {
            self.resume_growth();
            return Some((CacheSize::default(), Purpose::Shrink));
        }
        // A cache that was dropped for a blocked sequence must not grow for anything else first.
        if let Unblocking::Allocate { reserve } = self.growth.unblocking
            && size.is_zero()
            && let Some(needed) = self.needed_by_first(reserve)
        {
            return Some((needed, Purpose::Unblock));
        }
        for part in Part::ALL.into_iter().filter(|part| self.may_grow(*part)) {
            let more = self.target(part).saturating_sub(size[part]);
            if more > 0 {
                let mut grown = size;
                grown[part] += more.div_ceil(1 << self.growth.failures[part]);
                return Some((grown, Purpose::Grow(part)));
            }
        }
        if self.growth.has_leftovers {
            return Some((size, Purpose::Shrink));
        }
        if !self.growth.is_blocked {
            return None;
        }
        match self.growth.unblocking {
            Unblocking::Grow { reserve } | Unblocking::Allocate { reserve } => {
                Some((size.combine(self.needed_by_first(reserve)?, usize::max), Purpose::Unblock))
            }
            Unblocking::Drop => {
                self.growth.unblocking = Unblocking::Drop.next();
                Some((CacheSize::default(), Purpose::Shrink))
            }
            Unblocking::Nothing => None,
        }
    }

    /// A cache in which the first waiting sequence can run alone.
    fn needed_by_first(&self, reserve: bool) -> Option<CacheSize> {
        let first = self.waiting.front()?;
        let pages = first.runnable_length().div_ceil(PAGE_TOKENS);
        Some(CacheSize {
            slots: 1,
            states: fewest_states(1),
            table_rows: usize::from(first.needs_table_row()),
            pages: if reserve { self.growth.limit.pages.min(2 * pages) } else { pages },
        })
    }

    /// The size that a part should have now, if that is more than it has.
    fn target(&self, part: Part) -> usize {
        let (size, initial) = (self.cache.size()[part], self.growth.initial[part]);
        let wanted = self.wanted(part);
        if wanted <= size.max(initial) {
            return initial;
        }
        let roomy = match part {
            // The sequences that have asked for pages will go on to generate.
            Part::Pages => wanted + wanted / 2,
            Part::States => wanted,
            Part::Slots | Part::TableRows => wanted.next_power_of_two(),
        };
        let limit = if part == Part::States { self.most_states() } else { self.growth.limit[part] };
        roomy.max(2 * size).min(limit)
    }

    /// How much of a part it takes for every sequence to run, and for nothing that was used lately to be evicted.
    fn wanted(&self, part: Part) -> usize {
        let size = self.cache.size();
        let sequences = self.running.len() + self.waiting.len();
        match part {
            Part::Slots => {
                let keeps_rings =
                    size.slots < KEPT_CONVERSATIONS && !self.waiting.is_empty() && self.cache.would_overwrite_rings();
                sequences.max(size.slots + usize::from(keeps_rings))
            }
            Part::States if sequences == 0 => 0,
            Part::States => {
                let snapshots = self.cache.states.as_ref().map_or(0, |states| states.snapshot_count());
                self.states_per_sequence() * sequences.min(size.slots) + snapshots
            }
            Part::TableRows => {
                let admissible = self.waiting.iter().take(self.cache.free_slot_count());
                self.cache.table_rows_in_use() + admissible.filter(|sequence| sequence.needs_table_row()).count()
            }
            Part::Pages => {
                let draft_tokens = if self.speculator.is_some() { MAX_VERIFY_ROWS } else { 0 };
                let new_pages = |RunningSequence { sequence, cache }: &RunningSequence| {
                    let pages = (sequence.runnable_length() + draft_tokens).div_ceil(PAGE_TOKENS);
                    pages.saturating_sub(cache.block_table.len())
                };
                let for_running = self.cache.prefix_cache.shortfall(self.running.iter().map(new_pages).sum(), &[]);
                size.pages + for_running + if self.waiting.is_empty() { 0 } else { self.growth.missing_pages }
            }
        }
    }

    /// The states that one sequence needs in the target's pool or in a draft model's, which have the same size.
    fn states_per_sequence(&self) -> usize {
        let own = self.cache.states.as_ref().map_or(0, |states| states.per_sequence);
        own.max(self.speculator.as_ref().map_or(0, |speculator| speculator.states_per_sequence()))
    }

    /// Snapshots would fill any pool, so they may not take the states of slots that have never been needed.
    fn most_states(&self) -> usize {
        let limit = self.growth.limit;
        let for_snapshots = limit.states.saturating_sub(STATES_PER_SEQUENCE * limit.slots);
        let slots = self.cache.size().slots.max(KEPT_CONVERSATIONS);
        limit.states.min(self.states_per_sequence() * slots + for_snapshots)
    }
}
