//! The slots of fixed state. A step reads one and writes another, so a snapshot is a slot that is not written again.

use std::collections::BTreeMap;

/// Where a snapshot belongs: after so many tokens of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotKey {
    pub page: u32,
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    users: u32,
    place: Option<SnapshotKey>,
    last_wanted: u64,
}

pub struct StatePool {
    slots: Vec<Slot>,
    snapshots: BTreeMap<SnapshotKey, u32>,
    empty: Vec<u32>,
    clock: u64,
}

impl StatePool {
    pub fn new(count: usize) -> Self {
        let empty = (0..count as u32).rev().collect();
        Self { slots: vec![Slot::default(); count], snapshots: BTreeMap::new(), empty, clock: 0 }
    }

    pub fn in_use(&self) -> usize {
        self.slots.iter().filter(|slot| slot.users > 0).count()
    }

    pub fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    /// An empty slot, or else that of the snapshot that was wanted longest ago.
    pub fn allocate(&mut self) -> u32 {
        if self.empty.is_empty() {
            let unused = self.slots.iter().filter(|slot| slot.users == 0);
            if let Some(place) = unused.min_by_key(|slot| slot.last_wanted).and_then(|slot| slot.place) {
                self.forget(place);
            }
        }
        let number = self.empty.pop().expect("there are two slots or more for each seat");
        self.share(number);
        number
    }

    pub fn share(&mut self, slot: u32) {
        self.slots[slot as usize].users += 1;
    }

    pub fn release(&mut self, slot: u32) {
        self.slots[slot as usize].users -= 1;
        self.recycle(slot);
    }

    /// Makes a slot that is in use the snapshot at `place`, and at no other.
    pub fn keep(&mut self, number: u32, place: SnapshotKey) {
        for outdated in [Some(place), self.slots[number as usize].place].into_iter().flatten() {
            self.forget(outdated);
        }
        self.clock += 1;
        let slot = &mut self.slots[number as usize];
        (slot.place, slot.last_wanted) = (Some(place), self.clock);
        self.snapshots.insert(place, number);
    }

    /// The snapshots within the first `tokens` of a page, with their slots.
    pub fn within(&self, page: u32, tokens: usize) -> impl Iterator<Item = (SnapshotKey, u32)> {
        let places = SnapshotKey { page, tokens: 0 }..=SnapshotKey { page, tokens };
        self.snapshots.range(places).map(|(place, slot)| (*place, *slot))
    }

    /// For a page that is about to hold other tokens.
    pub fn forget_page(&mut self, page: u32) {
        for (place, _) in self.within(page, usize::MAX).collect::<Vec<_>>() {
            self.forget(place);
        }
    }

    fn forget(&mut self, place: SnapshotKey) {
        if let Some(slot) = self.snapshots.remove(&place) {
            self.slots[slot as usize].place = None;
            self.recycle(slot);
        }
    }

    fn recycle(&mut self, number: u32) {
        let slot = self.slots[number as usize];
        self.empty.extend((slot.users == 0 && slot.place.is_none()).then_some(number));
    }
}
