//! Who owns which part of the sequences' state on the GPU, and where a new sequence can start from what others left.

mod prefix_cache;
mod sliding_window;
mod state_pool;

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::kernels::{PAGE_TOKENS, Step};
pub use prefix_cache::{Match, Parent, PrefixCache};
pub use sliding_window::SlidingWindowCache;
pub use state_pool::{SnapshotKey, StatePool};

/// Slots of fixed state for each seat: a step reads one and writes another, and two keep the latest snapshots.
pub const STATES_PER_SEQUENCE: usize = 4;

/// The state of a running sequence.
#[derive(Debug, Default)]
pub struct SequenceCache {
    pub number: u32,
    pub pages: Vec<u32>,
    /// How many positions have been submitted.
    pub num_computed_tokens: usize,
    /// Whether any of them were submitted at this seat, rather than found in the cache.
    pub has_run: bool,
    /// How many of them other sequences can find.
    published: usize,
    adapter: u32,
    /// The slot with the fixed state at `filled`, and the one that the last step read.
    slots: [Option<u32>; 2],
}

/// What has to be copied before a step, as `[from, to]` and in this order.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Copies {
    pub pages: Vec<[u32; 2]>,
    /// Between seats.
    pub rings: Vec<[u32; 2]>,
}

/// Where a sequence can go on from, and what has the state there.
#[derive(Clone, Copy, Debug)]
struct Start {
    position: usize,
    last_page: u32,
    slot: Option<u32>,
    rings: Option<u32>,
}

pub struct CacheManager {
    /// The one left longest ago comes first.
    vacant: VecDeque<u32>,
    pub pages: PrefixCache,
    /// If the model has fixed state.
    pub slots: Option<StatePool>,
    pub rings: Option<SlidingWindowCache>,
}

impl CacheManager {
    pub fn new(seats: usize, pages: PrefixCache, slots: Option<StatePool>, rings: Option<SlidingWindowCache>) -> Self {
        Self { vacant: (0..seats as u32).collect(), pages, slots, rings }
    }

    pub fn empty_step(&self) -> Step {
        Step { longest_ring: self.rings.as_ref().map_or(0, SlidingWindowCache::longest), ..Step::default() }
    }

    pub fn has_vacancy(&self) -> bool {
        !self.vacant.is_empty()
    }

    /// A seat with pages for `positions`, and with as much of `reusable` filled in as the cache has.
    pub fn take(
        &mut self,
        adapter: u32,
        reusable: &[u32],
        positions: usize,
        copies: &mut Copies,
    ) -> Option<SequenceCache> {
        let number = *self.vacant.front()?;
        let start = self.latest_start(adapter, reusable, number);
        let num_computed_tokens = start.map_or(0, |start| start.position);
        let mut pages = start.map_or(Vec::new(), |start| self.pages.path_to(start.last_page));
        // A page that is only partly shared is copied, since the sequence will write to it.
        let partial = pages.pop_if(|_| !num_computed_tokens.is_multiple_of(PAGE_TOKENS));
        if self.pages.obtainable(&pages) < positions.div_ceil(PAGE_TOKENS) - pages.len() {
            return None;
        }

        self.vacant.pop_front();
        pages.iter().for_each(|page| self.pages.share(*page));
        let (published, slot) = (pages.len() * PAGE_TOKENS, start.and_then(|start| start.slot));
        let mut seat = SequenceCache {
            number,
            pages,
            num_computed_tokens,
            has_run: false,
            published,
            adapter,
            slots: [slot, None],
        };
        if let Some((slots, slot)) = self.slots.as_mut().zip(slot) {
            slots.share(slot);
        }
        self.grow(&mut seat, positions);
        copies.pages.extend(partial.map(|page| [page, seat.pages[num_computed_tokens / PAGE_TOKENS]]));
        if let Some(rings) = &mut self.rings {
            let source = start.and_then(|start| start.rings);
            rings.restart(number, adapter, source);
            copies.rings.extend(source.filter(|source| *source != number).map(|source| [source, number]));
        }
        self.publish(&mut seat, reusable);
        // The snapshot moves to the pages that are in use, which will last longer.
        self.snapshot(&seat);
        Some(seat)
    }

    /// Gives the seat pages for `positions`. False if there are too few.
    pub fn grow(&mut self, seat: &mut SequenceCache, positions: usize) -> bool {
        while seat.pages.len() < positions.div_ceil(PAGE_TOKENS) {
            let parent = seat.pages.last().map_or(Parent::Root { adapter: seat.adapter }, |last| Parent::Page(*last));
            let Some(page) = self.pages.allocate(parent) else { return false };
            self.slots.iter_mut().for_each(|slots| slots.forget_page(page));
            seat.pages.push(page);
        }
        true
    }

    /// Moves on by `rows` positions, and says which slots the step reads and writes.
    pub fn advance(&mut self, seat: &mut SequenceCache, rows: usize) -> [u32; 2] {
        (seat.num_computed_tokens, seat.has_run) = (seat.num_computed_tokens + rows, true);
        self.run_ahead(seat, seat.num_computed_tokens);
        let Some(slots) = &mut self.slots else { return [0; 2] };
        // What this step reads stays held, so that no other sequence of the step writes it.
        let [read, earlier] = seat.slots;
        earlier.into_iter().for_each(|slot| slots.release(slot));
        let written = slots.allocate();
        seat.slots = [Some(written), read];
        [read.unwrap_or(written), written]
    }

    /// Notes that so many positions may be written, whether they are kept or not.
    pub fn run_ahead(&mut self, seat: &SequenceCache, positions: usize) {
        self.rings.iter_mut().for_each(|rings| rings.advance(seat.number, positions));
    }

    /// For steps whose state will not be kept. Each seat may borrow once at a time.
    pub fn lend_slots(&mut self) -> [u32; 2] {
        self.slots.as_mut().map_or([0; 2], |slots| [slots.allocate(), slots.allocate()])
    }

    pub fn return_slots(&mut self, lent: [u32; 2]) {
        self.slots.iter_mut().for_each(|slots| lent.into_iter().for_each(|slot| slots.release(slot)));
    }

    /// Keeps the seat's fixed state as it now is, until its room is needed.
    pub fn snapshot(&mut self, seat: &SequenceCache) {
        if let Some((slots, slot)) = self.slots.as_mut().zip(seat.slots[0]) {
            let last = seat.num_computed_tokens - 1;
            slots.keep(slot, SnapshotKey { page: seat.pages[last / PAGE_TOKENS], tokens: last % PAGE_TOKENS + 1 });
        }
    }

    /// Lets later sequences find what has been submitted, as far as `tokens` says what it is.
    pub fn publish(&mut self, seat: &mut SequenceCache, tokens: &[u32]) {
        let known = &tokens[..seat.num_computed_tokens.min(tokens.len())];
        for (position, token) in known.iter().enumerate().skip(seat.published) {
            self.pages.append(seat.pages[position / PAGE_TOKENS], *token);
        }
        seat.published = known.len();
        self.rings.iter_mut().for_each(|rings| rings.publish(seat.number, known));
    }

    pub fn leave(&mut self, mut seat: SequenceCache, tokens: &[u32]) {
        self.publish(&mut seat, tokens);
        if seat.published == seat.num_computed_tokens {
            self.snapshot(&seat);
        }
        if let Some(slots) = &mut self.slots {
            seat.slots.into_iter().flatten().for_each(|slot| slots.release(slot));
        }
        self.pages.release(&seat.pages);
        self.vacant.push_back(seat.number);
    }

    /// Pages can be wound back to any position, rings a little, and fixed state only to a snapshot.
    fn latest_start(&self, adapter: u32, tokens: &[u32], seat: u32) -> Option<Start> {
        let reaches: Vec<(Option<u32>, RangeInclusive<usize>)> = match &self.rings {
            Some(rings) => (0..).map(Some).zip(rings.reaches(adapter, tokens)).collect(),
            None => vec![(None, 0..=usize::MAX)],
        };
        let mut stretches = Vec::new();
        for Match { page, start, tokens } in self.pages.matches(adapter, tokens) {
            match &self.slots {
                Some(slots) => stretches.extend(
                    slots
                        .within(page, tokens)
                        .map(|(at, slot)| (page, start + at.tokens..=start + at.tokens, Some(slot))),
                ),
                None => stretches.push((page, start + 1..=start + tokens, None)),
            }
        }
        let starts = stretches.iter().flat_map(|(last_page, positions, slot)| {
            reaches.iter().filter_map(move |(rings, reach)| {
                let position = *positions.end().min(reach.end());
                let start = Start { position, last_page: *last_page, slot: *slot, rings: *rings };
                (positions.contains(&position) && reach.contains(&position)).then_some(start)
            })
        });
        starts.max_by_key(|start| (start.position, start.rings == Some(seat)))
    }
}
