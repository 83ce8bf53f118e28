//! The pool of recurrent states, such as Mamba-2's. A step reads one state and writes another, so a snapshot is just a
//! state that is not written again.

use std::collections::BTreeMap;

/// Where a snapshot belongs: after the first `position` tokens of a sequence, the last of which is in `page`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotKey {
    pub page: u32,
    pub position: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    /// The number of running sequences that hold the state.
    users: u32,
    snapshot: Option<SnapshotKey>,
    last_used: u64,
}

pub struct StatePool {
    states: Vec<State>,
    snapshots: BTreeMap<SnapshotKey, u32>,
    empty: Vec<u32>,
    clock: u64,
}

impl StatePool {
    pub fn new(count: usize) -> Self {
        let empty = (0..count as u32).rev().collect();
        Self { states: vec![State::default(); count], snapshots: BTreeMap::new(), empty, clock: 0 }
    }

    pub fn in_use(&self) -> usize {
        self.states.iter().filter(|state| state.users > 0).count()
    }

    pub fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    /// Takes an empty state, or else evicts the least recently used snapshot.
    pub fn allocate(&mut self) -> u32 {
        if self.empty.is_empty() {
            let unused = self.states.iter().filter(|state| state.users == 0);
            if let Some(key) = unused.min_by_key(|state| state.last_used).and_then(|state| state.snapshot) {
                self.forget(key);
            }
        }
        let number = self.empty.pop().expect("the pool has room for the states that running sequences hold");
        self.share(number);
        number
    }

    pub fn share(&mut self, number: u32) {
        self.states[number as usize].users += 1;
    }

    pub fn release(&mut self, number: u32) {
        self.states[number as usize].users -= 1;
        self.recycle(number);
    }

    /// Makes a state that is in use the snapshot at `key`, and at no other.
    pub fn keep(&mut self, number: u32, key: SnapshotKey) {
        self.forget(key);
        if let Some(old_key) = self.states[number as usize].snapshot {
            self.forget(old_key);
        }
        self.states[number as usize].snapshot = Some(key);
        self.snapshots.insert(key, number);
        self.touch(key);
    }

    /// Makes the snapshot at `key`, if there still is one, the last to be evicted.
    pub fn touch(&mut self, key: SnapshotKey) {
        if let Some(number) = self.find(key) {
            self.clock += 1;
            self.states[number as usize].last_used = self.clock;
        }
    }

    pub fn find(&self, key: SnapshotKey) -> Option<u32> {
        self.snapshots.get(&key).copied()
    }

    /// Drops the snapshots within a page that no longer holds their tokens.
    pub fn forget_page(&mut self, page: u32) {
        let within_page = SnapshotKey { page, position: 0 }..=SnapshotKey { page, position: usize::MAX };
        let keys: Vec<SnapshotKey> = self.snapshots.range(within_page).map(|(key, _)| *key).collect();
        for key in keys {
            self.forget(key);
        }
    }

    fn forget(&mut self, key: SnapshotKey) {
        if let Some(number) = self.snapshots.remove(&key) {
            self.states[number as usize].snapshot = None;
            self.recycle(number);
        }
    }

    fn recycle(&mut self, number: u32) {
        let state = self.states[number as usize];
        if state.users == 0 && state.snapshot.is_none() {
            self.empty.push(number);
        }
    }
}
