//! Who owns which part of the sequences' state on the GPU.
//!
//! A running sequence has a seat, which comes with its pages and rings. When it ends, the seat is left as it is, so that a later
//! request with the same start can go on from there.

use std::collections::VecDeque;

use crate::kernels::{MAX_ROWS, PAGE_TOKENS, TOKEN_NONE};

/// Slots of fixed state for each seat: a step reads one and writes another, and the third can keep a bookmark.
pub const SEAT_SLOTS: u32 = 3;

/// The cache of layers with windows, which forgets old positions. Lengths are in positions.
#[derive(Clone, Copy, Debug)]
pub struct Rings {
    /// That of the narrowest window, were the context no limit.
    pub shortest: usize,
    pub context: usize,
}

#[derive(Debug, Default)]
pub struct Seat {
    pub number: u32,
    pub pages: Vec<u32>,
    /// How many positions have been submitted.
    pub filled: usize,
    /// The most that `filled` has been since it was last 0.
    furthest: usize,
    /// Which of the seat's slots has the fixed state at `filled`.
    slot: u32,
    /// An earlier position, and the slot that has its state.
    bookmark: Option<(usize, u32)>,
}

impl Seat {
    /// Moves on by `rows` positions, and says which slots the step reads and writes.
    pub fn advance(&mut self, rows: usize) -> [u32; 2] {
        let is_spare = |slot: &u32| *slot != self.slot && self.bookmark.is_none_or(|(_, kept)| kept != *slot);
        let next = (0..SEAT_SLOTS).find(is_spare).unwrap_or_default();
        self.filled += rows;
        self.furthest = self.furthest.max(self.filled);
        [std::mem::replace(&mut self.slot, next), next].map(|slot| self.number * SEAT_SLOTS + slot)
    }

    /// Keeps the fixed state as it now is.
    pub fn set_bookmark(&mut self) {
        self.bookmark = Some((self.filled, self.slot));
    }

    /// The last position, up to `position`, that the seat can go on from. Fixed state cannot be wound back.
    fn resumable(&self, position: usize, has_fixed_state: bool) -> usize {
        let stops = [self.filled, self.bookmark.map_or(0, |(kept, _)| kept)];
        if has_fixed_state { stops.into_iter().filter(|stop| *stop <= position).max().unwrap_or(0) } else { position }
    }

    /// Whether its rings still have the window before `position`. Each has room for a window and the longest step.
    fn remembers(&self, position: usize, rings: Rings) -> bool {
        self.furthest <= rings.shortest || self.furthest <= position + MAX_ROWS
    }

    fn rewind(&mut self, position: usize) {
        if let Some((_, slot)) = self.bookmark.filter(|(kept, _)| *kept == position) {
            self.slot = slot;
        }
        self.bookmark.take_if(|(kept, _)| *kept > position);
        self.filled = position;
        if position == 0 {
            self.furthest = 0;
        }
    }
}

pub struct Seats {
    /// With the tokens that each has cached; the one left longest ago comes first.
    vacant: VecDeque<(Seat, Vec<u32>)>,
    free_pages: Vec<u32>,
    pub has_fixed_state: bool,
    rings: Option<Rings>,
}

impl Seats {
    pub fn new(seats: usize, pages: usize, has_fixed_state: bool) -> Self {
        Self {
            vacant: (0..seats as u32).map(|number| (Seat { number, ..Seat::default() }, Vec::new())).collect(),
            free_pages: (0..pages as u32).rev().collect(),
            has_fixed_state,
            rings: None,
        }
    }

    pub fn with_rings(self, rings: Option<Rings>) -> Self {
        Self { rings, ..self }
    }

    /// As a step states it.
    pub fn longest_ring(&self) -> u32 {
        self.rings.map_or(0, |rings| rings.context.div_ceil(PAGE_TOKENS) as u32)
    }

    /// The seat that has most of `reusable` cached, with pages for `positions`.
    pub fn take(&mut self, reusable: &[u32], positions: usize) -> Option<Seat> {
        if self.obtainable_pages() < positions.div_ceil(PAGE_TOKENS) {
            return None;
        }
        let cached = |(seat, tokens): &(Seat, Vec<u32>)| {
            let common = tokens.iter().zip(reusable).take_while(|(old, new)| old == new && **old != TOKEN_NONE);
            let position = seat.resumable(common.count(), self.has_fixed_state);
            if self.rings.is_none_or(|rings| seat.remembers(position, rings)) { position } else { 0 }
        };
        let (index, position) = self.vacant.iter().map(cached).enumerate().rev().max_by_key(|(_, cached)| *cached)?;
        let (mut seat, _) = self.vacant.remove(index)?;
        seat.rewind(position);
        self.free_pages.extend(seat.pages.drain(position.div_ceil(PAGE_TOKENS)..));
        self.grow(&mut seat, positions);
        Some(seat)
    }

    /// Gives the seat pages for `positions`, from vacant seats if need be. False if there are too few.
    pub fn grow(&mut self, seat: &mut Seat, positions: usize) -> bool {
        let missing = positions.div_ceil(PAGE_TOKENS).saturating_sub(seat.pages.len());
        if self.obtainable_pages() < missing {
            return false;
        }
        for (vacant, tokens) in &mut self.vacant {
            if self.free_pages.len() < missing {
                self.free_pages.append(&mut vacant.pages);
                vacant.rewind(0);
                tokens.clear();
            }
        }
        seat.pages.extend(self.free_pages.drain(self.free_pages.len() - missing..));
        true
    }

    pub fn leave(&mut self, seat: Seat, tokens: &[u32]) {
        let cached = tokens[..seat.filled.min(tokens.len())].to_vec();
        self.vacant.push_back((seat, cached));
    }

    pub fn obtainable_pages(&self) -> usize {
        self.free_pages.len() + self.vacant.iter().map(|(seat, _)| seat.pages.len()).sum::<usize>()
    }
}
